# `kubectl apply -k .` installs what the chart does with its default values.
apiVersion: kustomize.config.k8s.io/v1beta1
kind: Kustomization
resources:
  - crds/lakestreamclusters.yaml
  - crds/materializationpolicies.yaml
  - crds/streammirrors.yaml
  - crds/streams.yaml
  - crds/streamusers.yaml
  - crds/tablecatalogs.yaml
  - deploy/namespace.yaml
  - deploy/operator.yaml
configurations:
  - deploy/images.yaml
