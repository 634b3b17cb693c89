# The operator's image, which is also the default for every cluster's pods.
image:
  repository: lakestream
  tag: ""  # default: the chart's appVersion
  pullPolicy: IfNotPresent
imagePullSecrets: []

# One replica holds a Lease and works; the others stand by.
replicas: 2

# The namespaces to manage, each with its own Role. Empty: all, with a ClusterRole.
watchNamespaces: []

crds:
  # Installs and upgrades the CRDs. They stay on uninstall, and with them every resource.
  install: true

rbac:
  # Lets the operator read a node's zone, and adds the resources to the view and edit roles.
  # With watchNamespaces, false leaves the chart with no cluster-wide role.
  clusterRoles: true

# Scrapes the operator itself. Needs the Prometheus operator's CRDs.
podMonitor:
  enabled: false
  labels: {}

resources:
  requests: {cpu: 50m, memory: 128Mi}
# Replaces the default, which is runAsNonRoot and the runtime's seccomp profile, with no user id.
podSecurityContext: {}
nodeSelector: {}
tolerations: []
affinity: {}
priorityClassName: ""
podLabels: {}
podAnnotations: {}
