apiVersion: apps/v1
kind: Deployment
metadata:
  {{- include "etcdetcetc.identity" . | nindent 2 }}
  labels:
    {{- include "etcdetcetc.labels" . | nindent 4 }}
spec:
  replicas: {{ int .Values.replicaCount }}
  {{- if and .Values.backup.volume (eq (int .Values.replicaCount) 1) }}
  # A new pod on another node could not mount a ReadWriteOnce volume while the old one runs.
  strategy:
    rollingUpdate:
      maxSurge: 0
      maxUnavailable: 1
  {{- end }}
  selector:
    matchLabels:
      {{- include "etcdetcetc.selector" . | nindent 6 }}
  template:
    metadata:
      labels:
        {{- include "etcdetcetc.labelsWith" (list . .Values.podLabels) | nindent 8 }}
      {{- with .Values.podAnnotations }}
      annotations:
        {{- include "etcdetcetc.texts" . | nindent 8 }}
      {{- end }}
    spec:
      serviceAccountName: {{ include "etcdetcetc.serviceAccount" . | quote }}
      # A Service's variables could be taken for flags.
      enableServiceLinks: false
      containers:
        - name: operator
          image: {{ include "etcdetcetc.image" . | quote }}
          imagePullPolicy: {{ .Values.image.pullPolicy }}
          args:
            - run
            # Also for one replica, since an upgrade runs two for a moment.
            - --leader-elect
            - --lease-name={{ include "etcdetcetc.fullname" . }}
            - --lease-duration={{ .Values.leaseDuration }}
            {{- with .Values.listen }}
            - --listen={{ printf (contains ":" .address | ternary "[%s]:%d" "%s:%d") .address (int .port) }}
            {{- end }}
            - --health-interval={{ .Values.healthInterval }}
            - --resync-interval={{ .Values.resyncInterval }}
            - --rotation-grace={{ .Values.rotationGrace }}
            - --cluster-domain={{ .Values.clusterDomain }}
            - --log-format={{ .Values.log.format }}
            {{- if .Values.backup.volume }}
            - --backup-dir=/backups
            {{- end }}
            {{- if .Values.backup.allowAmbientCredentials }}
            - --allow-ambient-credentials
            {{- end }}
            {{- range uniq (.Values.namespaces | default list) }}
            - --namespace={{ . }}
            {{- end }}
          env:
            - name: ETCDETCETC_POD_NAME
              valueFrom:
                fieldRef:
                  fieldPath: metadata.name
            - name: ETCDETCETC_GATEWAY_IMAGE
              value: {{ include "etcdetcetc.image" . | quote }}
            - name: RUST_LOG
              value: {{ .Values.log.level | quote }}
            {{- with .Values.extraEnv }}
            {{- toYaml . | nindent 12 }}
            {{- end }}
          ports:
            - name: http
              containerPort: {{ int .Values.listen.port }}
          startupProbe:
            httpGet: {path: /healthz, port: http}
            periodSeconds: 1
            failureThreshold: 60
          livenessProbe:
            httpGet: {path: /healthz, port: http}
            timeoutSeconds: 5
          readinessProbe:
            httpGet: {path: /readyz, port: http}
            periodSeconds: 2
            timeoutSeconds: 5
          terminationMessagePolicy: FallbackToLogsOnError
          {{- range $field := list "resources" "securityContext" }}
          {{- with get $.Values $field }}
          {{ $field }}:
            {{- toYaml . | nindent 12 }}
          {{- end }}
          {{- end }}
      {{- with .Values.backup.volume }}
          volumeMounts:
            - name: backups
              mountPath: /backups
      volumes:
        - name: backups
          {{- toYaml . | nindent 10 }}
      {{- end }}
      {{- with include "etcdetcetc.podSecurityContext" . | fromYaml }}
      securityContext:
        {{- toYaml . | nindent 8 }}
      {{- end }}
      {{- with .Values.priorityClassName }}
      priorityClassName: {{ quote . }}
      {{- end }}
      {{- with .Values.nodeSelector }}
      nodeSelector:
        {{- include "etcdetcetc.texts" . | nindent 8 }}
      {{- end }}
      {{- range $field := list "imagePullSecrets" "tolerations" "topologySpreadConstraints" }}
      {{- with get $.Values $field }}
      {{ $field }}:
        {{- toYaml . | nindent 8 }}
      {{- end }}
      {{- end }}
      affinity:
        {{- with .Values.affinity }}
        {{- toYaml . | nindent 8 }}
        {{- else }}
        podAntiAffinity:
          preferredDuringSchedulingIgnoredDuringExecution:
            - weight: 100
              podAffinityTerm:
                topologyKey: kubernetes.io/hostname
                labelSelector:
                  matchLabels:
                    {{- include "etcdetcetc.selector" . | nindent 20 }}
        {{- end }}
