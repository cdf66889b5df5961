{{- /* Headless, since each replica has metrics of its own. A Service's name must start with a letter. */}}
apiVersion: v1
kind: Service
metadata:
  name: {{ regexReplaceAll "^([0-9])" (include "etcdetcetc.fullname" .) "x${1}" }}-metrics
  namespace: {{ .Release.Namespace | quote }}
  labels:
    {{- include "etcdetcetc.labels" . | nindent 4 }}
spec:
  clusterIP: None
  selector:
    {{- include "etcdetcetc.selector" . | nindent 4 }}
  ports:
    - name: http
      port: {{ int .Values.listen.port }}
      targetPort: http
