{{- /* Templates, since Helm never upgrades what is in crds/. Deleting a CRD deletes its objects. */}}
{{- if .Values.crds.install }}
{{- $keep := dict "helm.sh/resource-policy" "keep" "argocd.argoproj.io/sync-options" "Delete=false,Prune=false" }}
{{- range regexSplit "(?m)^---$" (.Files.Get "files/crds.yaml") -1 }}
{{- $crd := fromYaml . }}
{{- with $crd.Error }}{{ fail . }}{{ end }}
{{- if $crd }}
{{- $_ := merge $crd.metadata (dict "annotations" $keep "labels" (include "etcdetcetc.labels" $ | fromYaml)) }}
---
{{ toYaml $crd }}
{{- end }}
{{- end }}
{{- end }}
