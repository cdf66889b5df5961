# The etcd of the development loop. The Tiltfile fills in its image.
apiVersion: v1
kind: Secret
metadata: {name: hub-root, namespace: etcd-system}
stringData: {username: root, password: development}
---
apiVersion: v1
kind: Service
metadata: {name: etcd, namespace: etcd-system}
spec:
  selector: {app: etcd}
  ports: [{port: 2379}]
---
apiVersion: apps/v1
kind: StatefulSet
metadata: {name: etcd, namespace: etcd-system}
spec:
  serviceName: etcd
  selector:
    matchLabels: {app: etcd}
  template:
    metadata:
      labels: {app: etcd}
    spec:
      enableServiceLinks: false
      containers:
        - name: etcd
          image: ETCD_IMAGE
          command:
            - etcd
            - --data-dir=/data/etcd
            - --listen-client-urls=http://0.0.0.0:2379
            - --advertise-client-urls=http://etcd.etcd-system.svc:2379
          readinessProbe:
            tcpSocket: {port: 2379}
            periodSeconds: 1
          volumeMounts: [{name: data, mountPath: /data}]
  volumeClaimTemplates:
    - metadata: {name: data}
      spec:
        accessModes: [ReadWriteOnce]
        resources:
          requests: {storage: 1Gi}
