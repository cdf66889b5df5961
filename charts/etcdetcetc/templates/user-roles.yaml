{{- /* Clusters, gateways, backup stores and migrations reach every tenant's keys, so they are not for editors. */}}
{{- if and .Values.rbac.create .Values.rbac.aggregate }}
apiVersion: rbac.authorization.k8s.io/v1
kind: ClusterRole
metadata:
  name: {{ include "etcdetcetc.fullname" . }}-view
  labels:
    {{- include "etcdetcetc.labels" . | nindent 4 }}
    rbac.authorization.k8s.io/aggregate-to-view: "true"
rules:
  - apiGroups: [etcdetcetc.io]
    resources: [etcdtenants, etcdtenantrestores, etcdclusters, etcdmembers, etcdbackupstores, etcdgateways]
    verbs: [get, list, watch]
---
apiVersion: rbac.authorization.k8s.io/v1
kind: ClusterRole
metadata:
  name: {{ include "etcdetcetc.fullname" . }}-edit
  labels:
    {{- include "etcdetcetc.labels" . | nindent 4 }}
    rbac.authorization.k8s.io/aggregate-to-edit: "true"
rules:
  - apiGroups: [etcdetcetc.io]
    resources: [etcdtenants, etcdtenantrestores]
    verbs: [create, update, patch, delete, deletecollection]
{{- end }}
