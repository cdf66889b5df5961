{{/* Short enough to take a suffix. A name that is cut gets a hash, so that it stays its own. */}}
{{- define "etcdetcetc.fullname" -}}
{{- $name := contains "etcdetcetc" .Release.Name | ternary .Release.Name (printf "%s-etcdetcetc" .Release.Name) -}}
{{- $name = .Values.fullnameOverride | default $name | replace "." "-" -}}
{{- if gt (len $name) 50 -}}
{{- printf "%s-%s" (trunc 41 $name | trimSuffix "-") (sha256sum $name | trunc 8) -}}
{{- else -}}
{{- $name -}}
{{- end -}}
{{- end }}

{{- define "etcdetcetc.selector" -}}
app.kubernetes.io/name: etcdetcetc
app.kubernetes.io/instance: {{ .Release.Name | quote }}
{{- end }}

{{- define "etcdetcetc.labels" -}}
{{ include "etcdetcetc.selector" . }}
app.kubernetes.io/version: {{ .Chart.AppVersion | replace "+" "_" | quote }}
app.kubernetes.io/managed-by: {{ .Release.Service }}
{{- end }}

{{/* The name and the namespace of an object that belongs to the release. */}}
{{- define "etcdetcetc.identity" -}}
name: {{ include "etcdetcetc.fullname" . | quote }}
namespace: {{ .Release.Namespace | quote }}
{{- end }}

{{/* Takes the root and a map of the user's labels, which give way to the chart's own. */}}
{{- define "etcdetcetc.labelsWith" -}}
{{- $own := include "etcdetcetc.labels" (first .) | fromYaml -}}
{{- include "etcdetcetc.texts" (merge $own (last . | default dict)) -}}
{{- end }}

{{/* A map whose values Kubernetes wants as strings, even `true`. */}}
{{- define "etcdetcetc.texts" -}}
{{- $texts := dict -}}
{{- range $key, $value := . }}{{ $_ := set $texts $key (toString $value) }}{{ end -}}
{{- toYaml $texts -}}
{{- end }}

{{- define "etcdetcetc.serviceAccount" -}}
{{- if .Values.serviceAccount.create -}}
{{- .Values.serviceAccount.name | default (include "etcdetcetc.fullname" .) -}}
{{- else -}}
{{- required "serviceAccount.create is false, so set serviceAccount.name to an account that exists" .Values.serviceAccount.name -}}
{{- end -}}
{{- end }}

{{- define "etcdetcetc.image" -}}
{{- with .Values.image -}}
{{- if regexMatch "[:@][^/]*$" .repository -}}
{{- fail (printf "image.repository is %q: move what follows the name to image.tag or image.digest" .repository) -}}
{{- else if .digest -}}
{{- printf "%s@%s" .repository .digest -}}
{{- else -}}
{{- printf "%s:%s" .repository (.tag | default $.Chart.AppVersion) -}}
{{- end -}}
{{- end -}}
{{- end }}

{{/* A new volume is root's, so the operator needs an fsGroup. OpenShift assigns one, and refuses others. */}}
{{- define "etcdetcetc.podSecurityContext" -}}
{{- $context := deepCopy (.Values.podSecurityContext | default dict) -}}
{{- if and .Values.backup.volume (not (.Capabilities.APIVersions.Has "security.openshift.io/v1")) -}}
{{- $defaults := dict "fsGroup" ($context.runAsUser | default 65532) "fsGroupChangePolicy" "OnRootMismatch" -}}
{{- range $field, $value := $defaults -}}
{{- if not (hasKey $context $field) }}{{ $_ := set $context $field $value }}{{ end -}}
{{- end -}}
{{- end -}}
{{- toYaml $context -}}
{{- end }}

{{/* A role and its binding to the operator. Without a namespace, both are cluster-wide. */}}
{{- define "etcdetcetc.grant" -}}
{{- $kind := empty .namespace | ternary "ClusterRole" "Role" }}
{{- $name := printf "%s%s" (include "etcdetcetc.fullname" .root) (.suffix | default "") }}
{{- $metadata := dict "name" $name "labels" (include "etcdetcetc.labels" .root | fromYaml) }}
{{- with .namespace }}{{ $_ := set $metadata "namespace" . }}{{ end }}
---
apiVersion: rbac.authorization.k8s.io/v1
kind: {{ $kind }}
metadata:
  {{- toYaml $metadata | nindent 2 }}
rules:
  {{- toYaml .rules | nindent 2 }}
---
apiVersion: rbac.authorization.k8s.io/v1
kind: {{ $kind }}Binding
metadata:
  {{- toYaml $metadata | nindent 2 }}
roleRef:
  apiGroup: rbac.authorization.k8s.io
  kind: {{ $kind }}
  name: {{ $name | quote }}
subjects:
  - kind: ServiceAccount
    name: {{ include "etcdetcetc.serviceAccount" .root | quote }}
    namespace: {{ .root.Release.Namespace | quote }}
{{- end }}
