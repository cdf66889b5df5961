{{- if .Values.rbac.create }}
{{- $rules := .Files.Get "files/rules.yaml" | fromYaml }}
{{- with $rules.Error }}{{ fail . }}{{ end }}

{{- if .Values.namespaces }}
{{- include "etcdetcetc.grant" (dict "root" $ "rules" $rules.cluster) }}
{{- include "etcdetcetc.grant" (dict "root" $ "rules" $rules.default "namespace" "default" "suffix" "-events") }}
{{- range uniq .Values.namespaces }}
{{- include "etcdetcetc.grant" (dict "root" $ "rules" $rules.namespaced "namespace" .) }}
{{- end }}
{{- else }}
{{- include "etcdetcetc.grant" (dict "root" $ "rules" (concat $rules.namespaced $rules.cluster)) }}
{{- end }}

{{- /* RBAC cannot limit `create` to one name. */}}
{{- $leases := dict "apiGroups" (list "coordination.k8s.io") "resources" (list "leases") }}
{{- $create := merge (dict "verbs" (list "create")) $leases }}
{{- $hold := merge (dict "verbs" (list "get" "update") "resourceNames" (list (include "etcdetcetc.fullname" .))) $leases }}
{{- include "etcdetcetc.grant" (dict "root" $ "rules" (list $create $hold) "namespace" .Release.Namespace "suffix" "-lease") }}
{{- end }}
