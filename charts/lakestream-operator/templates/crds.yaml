{{- /* Templated, since Helm never upgrades what is in a chart's crds/ folder. */}}
{{- if .Values.crds.install }}
{{- $keep := "\nmetadata:\n  annotations:\n    helm.sh/resource-policy: keep\n    argocd.argoproj.io/sync-options: Delete=false,Prune=false\n" }}
{{- range $path, $_ := .Files.Glob "files/crds/*.yaml" }}
---
{{ $.Files.Get $path | replace "\r\n" "\n" | replace "\nmetadata:\n" $keep }}
{{- else }}
{{- fail "the chart has no CRDs under files/crds: use a whole copy of it, or install them yourself and set crds.install=false" }}
{{- end }}
{{- end }}
