# `kubectl apply -k monitoring` installs the alerts and the dashboard: see docs/monitoring.md.
apiVersion: kustomize.config.k8s.io/v1beta1
kind: Kustomization
namespace: lakestream-system
resources: [alerts.yaml]
configMapGenerator:
  - name: lakestream-dashboard
    files: [lakestream.json=dashboard.json]
    options:
      disableNameSuffixHash: true
      labels: {grafana_dashboard: "1"}
