# Made by `cargo xtask generate`. Do not edit.
---
apiVersion: v1
kind: Namespace
metadata:
  name: etcdetcetc
  labels:
    pod-security.kubernetes.io/enforce: restricted
---
apiVersion: policy/v1
kind: PodDisruptionBudget
metadata:
  name: "etcdetcetc"
  namespace: "etcdetcetc"
  labels:
    app.kubernetes.io/name: etcdetcetc
    app.kubernetes.io/instance: "etcdetcetc"
    app.kubernetes.io/version: "0.1.0"
spec:
  maxUnavailable: 1
  unhealthyPodEvictionPolicy: AlwaysAllow
  selector:
    matchLabels:
      app.kubernetes.io/name: etcdetcetc
      app.kubernetes.io/instance: "etcdetcetc"
---
apiVersion: v1
kind: ServiceAccount
metadata:
  name: "etcdetcetc"
  namespace: "etcdetcetc"
  labels:
    app.kubernetes.io/name: etcdetcetc
    app.kubernetes.io/instance: "etcdetcetc"
    app.kubernetes.io/version: "0.1.0"
---
apiVersion: rbac.authorization.k8s.io/v1
kind: ClusterRole
metadata:
  labels:
    app.kubernetes.io/instance: etcdetcetc
    app.kubernetes.io/name: etcdetcetc
    app.kubernetes.io/version: 0.1.0
  name: etcdetcetc
rules:
  - apiGroups:
    - etcdetcetc.io
    resources:
    - etcdbackupstores
    - etcdclusters
    - etcdgateways
    - etcdtenantrestores
    - etcdtenants
    verbs:
    - get
    - list
    - watch
    - patch
  - apiGroups:
    - etcdetcetc.io
    resources:
    - etcdgateways
    verbs:
    - create
  - apiGroups:
    - etcdetcetc.io
    resources:
    - etcdbackupstores/status
    - etcdclusters/status
    - etcdgateways/status
    - etcdmembers/status
    - etcdtenantrestores/status
    - etcdtenants/status
    verbs:
    - patch
  - apiGroups:
    - ""
    resources:
    - secrets
    verbs:
    - get
    - list
    - watch
    - create
    - update
    - patch
    - delete
  - apiGroups:
    - ""
    resources:
    - configmaps
    verbs:
    - get
    - list
    - watch
    - create
    - update
    - delete
  - apiGroups:
    - ""
    resources:
    - namespaces
    verbs:
    - get
  - apiGroups:
    - events.k8s.io
    resources:
    - events
    verbs:
    - create
  - apiGroups:
    - etcdetcetc.io
    resources:
    - etcdmembers
    verbs:
    - get
    - list
    - watch
    - create
    - update
    - patch
    - delete
  - apiGroups:
    - apps
    resources:
    - deployments
    - statefulsets
    verbs:
    - get
    - list
    - watch
    - create
    - update
    - delete
  - apiGroups:
    - policy
    resources:
    - poddisruptionbudgets
    verbs:
    - get
    - list
    - watch
    - create
    - update
    - delete
  - apiGroups:
    - ""
    resources:
    - services
    verbs:
    - get
    - list
    - watch
    - create
    - update
    - delete
  - apiGroups:
    - ""
    resources:
    - persistentvolumeclaims
    verbs:
    - get
    - list
    - watch
    - create
    - update
    - patch
    - delete
  - apiGroups:
    - ""
    resources:
    - pods
    verbs:
    - list
    - watch
    - create
    - patch
    - delete
  - apiGroups:
    - etcdetcetc.io
    resources:
    - etcdclusterdrains
    - etcdtenantimports
    - etcdtenantmigrations
    verbs:
    - get
    - list
    - watch
    - patch
  - apiGroups:
    - etcdetcetc.io
    resources:
    - etcdtenantmigrations
    verbs:
    - create
    - delete
  - apiGroups:
    - etcdetcetc.io
    resources:
    - etcdclusterdrains/status
    - etcdtenantimports/status
    - etcdtenantmigrations/status
    verbs:
    - patch
  - apiGroups:
    - ""
    resourceNames:
    - kube-system
    resources:
    - namespaces
    verbs:
    - get
---
apiVersion: rbac.authorization.k8s.io/v1
kind: ClusterRole
metadata:
  name: etcdetcetc-view
  labels:
    app.kubernetes.io/name: etcdetcetc
    app.kubernetes.io/instance: "etcdetcetc"
    app.kubernetes.io/version: "0.1.0"
    rbac.authorization.k8s.io/aggregate-to-view: "true"
rules:
  - apiGroups: [etcdetcetc.io]
    resources: [etcdtenants, etcdtenantrestores, etcdclusters, etcdmembers, etcdbackupstores, etcdgateways]
    verbs: [get, list, watch]
---
apiVersion: rbac.authorization.k8s.io/v1
kind: ClusterRole
metadata:
  name: etcdetcetc-edit
  labels:
    app.kubernetes.io/name: etcdetcetc
    app.kubernetes.io/instance: "etcdetcetc"
    app.kubernetes.io/version: "0.1.0"
    rbac.authorization.k8s.io/aggregate-to-edit: "true"
rules:
  - apiGroups: [etcdetcetc.io]
    resources: [etcdtenants, etcdtenantrestores]
    verbs: [create, update, patch, delete, deletecollection]
---
apiVersion: rbac.authorization.k8s.io/v1
kind: ClusterRoleBinding
metadata:
  labels:
    app.kubernetes.io/instance: etcdetcetc
    app.kubernetes.io/name: etcdetcetc
    app.kubernetes.io/version: 0.1.0
  name: etcdetcetc
roleRef:
  apiGroup: rbac.authorization.k8s.io
  kind: ClusterRole
  name: "etcdetcetc"
subjects:
  - kind: ServiceAccount
    name: "etcdetcetc"
    namespace: "etcdetcetc"
---
apiVersion: rbac.authorization.k8s.io/v1
kind: Role
metadata:
  labels:
    app.kubernetes.io/instance: etcdetcetc
    app.kubernetes.io/name: etcdetcetc
    app.kubernetes.io/version: 0.1.0
  name: etcdetcetc-lease
  namespace: etcdetcetc
rules:
  - apiGroups:
    - coordination.k8s.io
    resources:
    - leases
    verbs:
    - create
  - apiGroups:
    - coordination.k8s.io
    resourceNames:
    - etcdetcetc
    resources:
    - leases
    verbs:
    - get
    - update
---
apiVersion: rbac.authorization.k8s.io/v1
kind: RoleBinding
metadata:
  labels:
    app.kubernetes.io/instance: etcdetcetc
    app.kubernetes.io/name: etcdetcetc
    app.kubernetes.io/version: 0.1.0
  name: etcdetcetc-lease
  namespace: etcdetcetc
roleRef:
  apiGroup: rbac.authorization.k8s.io
  kind: Role
  name: "etcdetcetc-lease"
subjects:
  - kind: ServiceAccount
    name: "etcdetcetc"
    namespace: "etcdetcetc"
---
apiVersion: v1
kind: Service
metadata:
  name: etcdetcetc-metrics
  namespace: "etcdetcetc"
  labels:
    app.kubernetes.io/name: etcdetcetc
    app.kubernetes.io/instance: "etcdetcetc"
    app.kubernetes.io/version: "0.1.0"
spec:
  clusterIP: None
  selector:
    app.kubernetes.io/name: etcdetcetc
    app.kubernetes.io/instance: "etcdetcetc"
  ports:
    - name: http
      port: 8080
      targetPort: http
---
apiVersion: apps/v1
kind: Deployment
metadata:
  name: "etcdetcetc"
  namespace: "etcdetcetc"
  labels:
    app.kubernetes.io/name: etcdetcetc
    app.kubernetes.io/instance: "etcdetcetc"
    app.kubernetes.io/version: "0.1.0"
spec:
  replicas: 2
  selector:
    matchLabels:
      app.kubernetes.io/name: etcdetcetc
      app.kubernetes.io/instance: "etcdetcetc"
  template:
    metadata:
      labels:
        app.kubernetes.io/instance: etcdetcetc
        app.kubernetes.io/name: etcdetcetc
        app.kubernetes.io/version: 0.1.0
    spec:
      serviceAccountName: "etcdetcetc"
      # A Service's variables could be taken for flags.
      enableServiceLinks: false
      containers:
        - name: operator
          image: "localhost/etcdetcetc:0.1.0"
          imagePullPolicy: IfNotPresent
          args:
            - run
            # Also for one replica, since an upgrade runs two for a moment.
            - --leader-elect
            - --lease-name=etcdetcetc
            - --lease-duration=15s
            - --listen=0.0.0.0:8080
            - --health-interval=15s
            - --resync-interval=5m
            - --rotation-grace=10m
            - --cluster-domain=cluster.local
            - --log-format=text
          env:
            - name: ETCDETCETC_POD_NAME
              valueFrom:
                fieldRef:
                  fieldPath: metadata.name
            - name: ETCDETCETC_GATEWAY_IMAGE
              value: "localhost/etcdetcetc:0.1.0"
            - name: RUST_LOG
              value: "info"
          ports:
            - name: http
              containerPort: 8080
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
          resources:
            limits:
              memory: 512Mi
            requests:
              cpu: 20m
              memory: 64Mi
          securityContext:
            allowPrivilegeEscalation: false
            capabilities:
              drop:
              - ALL
            readOnlyRootFilesystem: true
      securityContext:
        runAsNonRoot: true
        seccompProfile:
          type: RuntimeDefault
      affinity:
        podAntiAffinity:
          preferredDuringSchedulingIgnoredDuringExecution:
            - weight: 100
              podAffinityTerm:
                topologyKey: kubernetes.io/hostname
                labelSelector:
                  matchLabels:
                    app.kubernetes.io/name: etcdetcetc
                    app.kubernetes.io/instance: "etcdetcetc"
