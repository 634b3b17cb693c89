# A database and an object store to try things on: one pod each, no backups.
apiVersion: v1
kind: Service
metadata: {name: demo-db}
spec:
  selector: {app.kubernetes.io/name: postgres}
  ports: [{port: 5432}]
---
apiVersion: apps/v1
kind: StatefulSet
metadata: {name: demo-db}
spec:
  serviceName: demo-db
  selector:
    matchLabels: {app.kubernetes.io/name: postgres}
  template:
    metadata:
      labels: {app.kubernetes.io/name: postgres}
    spec:
      enableServiceLinks: false
      automountServiceAccountToken: false
      terminationGracePeriodSeconds: 10
      securityContext:
        runAsNonRoot: true
        runAsUser: 999
        runAsGroup: 999
        fsGroup: 999
        fsGroupChangePolicy: OnRootMismatch
        seccompProfile: {type: RuntimeDefault}
      containers:
        - name: postgres
          image: postgres:17
          env:
            - {name: PGDATA, value: /data/postgres}
            - {name: POSTGRES_USER, value: lakestream}
            - {name: POSTGRES_DB, value: lakestream}
            - name: POSTGRES_PASSWORD
              valueFrom:
                secretKeyRef: {name: demo-db-app, key: password}
          readinessProbe:
            tcpSocket: {port: 5432}
            periodSeconds: 1
          resources:
            requests: {cpu: 50m, memory: 128Mi}
          securityContext:
            allowPrivilegeEscalation: false
            capabilities: {drop: [ALL]}
          volumeMounts: [{name: data, mountPath: /data}]
  volumeClaimTemplates:
    - metadata: {name: data}
      spec:
        accessModes: [ReadWriteOnce]
        resources:
          requests: {storage: 2Gi}
---
apiVersion: v1
kind: Service
metadata: {name: s3}
spec:
  selector: {app.kubernetes.io/name: s3}
  ports: [{port: 8333}]
---
apiVersion: apps/v1
kind: StatefulSet
metadata: {name: s3}
spec:
  serviceName: s3
  selector:
    matchLabels: {app.kubernetes.io/name: s3}
  template:
    metadata:
      labels: {app.kubernetes.io/name: s3}
    spec:
      enableServiceLinks: false # SeaweedFS would read S3_PORT as a flag
      automountServiceAccountToken: false
      terminationGracePeriodSeconds: 10
      securityContext:
        runAsNonRoot: true
        runAsUser: 1000
        runAsGroup: 1000
        fsGroup: 1000
        seccompProfile: {type: RuntimeDefault}
      containers:
        - name: seaweedfs
          image: chrislusf/seaweedfs:4.18
          command:
            - /usr/bin/weed
            - server
            - -s3
            - -dir=/data
            # Only S3 asks for keys, so the other parts stay on the pod's loopback.
            - -ip=127.0.0.1
            - -ip.bind=127.0.0.1
            - -s3.ip.bind=0.0.0.0
            - -master.telemetry=false
            - -master.volumeSizeLimitMB=1024
            - -volume.max=100
            - -volume.preStopSeconds=0
          envFrom:
            - secretRef: {name: s3}
          readinessProbe:
            httpGet: {path: /healthz, port: 8333}
            periodSeconds: 1
            timeoutSeconds: 5
          resources:
            requests: {cpu: 50m, memory: 128Mi}
            limits: {cpu: 500m} # this version can spin while idle
          securityContext:
            allowPrivilegeEscalation: false
            capabilities: {drop: [ALL]}
          volumeMounts: [{name: data, mountPath: /data}]
  volumeClaimTemplates:
    - metadata: {name: data}
      spec:
        accessModes: [ReadWriteOnce]
        resources:
          requests: {storage: 10Gi}
