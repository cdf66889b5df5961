{{- with .Values.monitoring.serviceMonitor }}
{{- if .enabled }}
---
apiVersion: monitoring.coreos.com/v1
kind: ServiceMonitor
metadata:
  {{- include "etcdetcetc.identity" $ | nindent 2 }}
  labels:
    {{- include "etcdetcetc.labelsWith" (list $ .labels) | nindent 4 }}
spec:
  selector:
    matchLabels:
      {{- include "etcdetcetc.selector" $ | nindent 6 }}
  endpoints:
    - port: http
      interval: {{ .interval }}
      # The label `namespace` is the object's, and not the operator's.
      honorLabels: true
---
apiVersion: monitoring.coreos.com/v1
kind: PodMonitor
metadata:
  name: {{ include "etcdetcetc.fullname" $ }}-gateways
  namespace: {{ $.Release.Namespace | quote }}
  labels:
    {{- include "etcdetcetc.labelsWith" (list $ .labels) | nindent 4 }}
spec:
  namespaceSelector:
    {{- with $.Values.namespaces }}
    matchNames: {{ uniq . | toJson }}
    {{- else }}
    any: true
    {{- end }}
  selector:
    matchExpressions:
      - {key: etcdetcetc.io/gateway, operator: Exists}
  podMetricsEndpoints:
    - port: metrics
      interval: {{ .interval }}
      # The label `namespace` is the tenant's.
      honorLabels: true
{{- end }}
{{- end }}

{{- with .Values.monitoring.alerts }}
{{- if .enabled }}
{{- $group := first ($.Files.Get "files/alerts.yaml" | fromYaml).groups }}
{{- $disabled := .disabled | default list }}
{{- $names := list }}
{{- $rules := list }}
{{- range $group.rules }}
{{- $names = append $names .alert }}
{{- if not (has .alert $disabled) }}{{ $rules = append $rules . }}{{ end }}
{{- end }}
{{- range $disabled }}
{{- if not (has . $names) }}
{{- fail (printf "monitoring.alerts.disabled names %q; choose among %s" . (join ", " $names)) }}
{{- end }}
{{- end }}
---
apiVersion: monitoring.coreos.com/v1
kind: PrometheusRule
metadata:
  {{- include "etcdetcetc.identity" $ | nindent 2 }}
  labels:
    {{- include "etcdetcetc.labelsWith" (list $ .labels) | nindent 4 }}
spec:
  groups:
    {{- list (set $group "rules" $rules) | toYaml | nindent 4 }}
{{- end }}
{{- end }}

{{- with .Values.monitoring.dashboard }}
{{- if .enabled }}
---
apiVersion: v1
kind: ConfigMap
metadata:
  name: {{ include "etcdetcetc.fullname" $ }}-dashboard
  namespace: {{ $.Release.Namespace | quote }}
  labels:
    {{- include "etcdetcetc.labelsWith" (list $ .labels) | nindent 4 }}
  {{- with .annotations }}
  annotations:
    {{- include "etcdetcetc.texts" . | nindent 4 }}
  {{- end }}
data:
  etcdetcetc.json: {{ $.Files.Get "files/dashboard.json" | quote }}
{{- end }}
{{- end }}
