{{- define "operator.rules.manage" -}}
- apiGroups: [lakestream.io]
  resources:
    - lakestreamclusters
    - streams
    - tablecatalogs
    - materializationpolicies
    - streamusers
    - streammirrors
  verbs: [get, list, watch]
- apiGroups: [lakestream.io]
  resources:
    - lakestreamclusters/status
    - streams/status
    - tablecatalogs/status
    - materializationpolicies/status
    - streamusers/status
    - streammirrors/status
    - streams # for the finalizer
  verbs: [patch]
# Adopting an object changes its owner, and that needs the right to delete it.
- apiGroups: [""]
  resources: [secrets, services, serviceaccounts]
  verbs: [get, list, watch, create, patch, delete]
- apiGroups: [apps]
  resources: [statefulsets, deployments]
  verbs: [get, list, watch, create, patch, delete]
- apiGroups: [policy]
  resources: [poddisruptionbudgets]
  verbs: [get, list, watch, create, patch, delete]
- apiGroups: [networking.k8s.io]
  resources: [networkpolicies]
  verbs: [get, list, watch, create, patch, delete]
- apiGroups: [monitoring.coreos.com]
  resources: [podmonitors]
  verbs: [get, create, patch, delete]
- apiGroups: [""]
  resources: [persistentvolumeclaims]
  verbs: [get, list, watch, create, patch]
- apiGroups: [""]
  resources: [pods]
  verbs: [get, list, watch, patch]
- apiGroups: [""]
  resources: [configmaps]
  verbs: [get, list, watch]
- apiGroups: [""]
  resources: [events]
  verbs: [create]
{{- end }}

{{- define "operator.rules.elect" -}}
- apiGroups: [coordination.k8s.io]
  resources: [leases]
  verbs: [create]
- apiGroups: [coordination.k8s.io]
  resources: [leases]
  resourceNames: [{{ include "operator.name" . }}]
  verbs: [get, update]
{{- end }}

{{- define "operator.rules.zones" -}}
- apiGroups: [""]
  resources: [nodes]
  verbs: [get]
{{- end }}

{{- $name := printf "%s:%s" (include "operator.name" .) .Release.Namespace -}}
apiVersion: v1
kind: ServiceAccount
metadata:
  {{- include "operator.metadata" . | nindent 2 }}
{{- include "operator.grant" (dict "root" . "name" (print $name ":elect") "rules" "operator.rules.elect" "namespace" .Release.Namespace) }}
{{- range .Values.watchNamespaces }}
{{- include "operator.grant" (dict "root" $ "name" $name "rules" "operator.rules.manage" "namespace" .) }}
{{- else }}
{{- include "operator.grant" (dict "root" . "name" $name "rules" "operator.rules.manage") }}
{{- end }}
{{- if .Values.rbac.clusterRoles }}
{{- include "operator.grant" (dict "root" . "name" (print $name ":zones") "rules" "operator.rules.zones") }}
{{- range $role, $verbs := dict "view" "get, list, watch" "edit" "create, update, patch, delete, deletecollection" }}
---
apiVersion: rbac.authorization.k8s.io/v1
kind: ClusterRole
metadata:
  name: {{ $name }}:{{ $role }}
  labels:
    {{- include "operator.labels" $ | nindent 4 }}
    rbac.authorization.k8s.io/aggregate-to-{{ $role }}: "true"
rules:
  - apiGroups: [lakestream.io]
    resources:
      - lakestreamclusters
      - lakestreamclusters/scale
      - streams
      - tablecatalogs
      - materializationpolicies
      - streamusers
      - streammirrors
    verbs: [{{ $verbs }}]
{{- end }}
{{- end }}
