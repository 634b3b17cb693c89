# Generated from the chart by `make manifests`.
---
apiVersion: v1
kind: ServiceAccount
metadata:
  name: lakestream-operator
  namespace: "lakestream-system"
  labels:
    app.kubernetes.io/name: lakestream-operator
---
apiVersion: rbac.authorization.k8s.io/v1
kind: ClusterRole
metadata:
  name: lakestream-operator:lakestream-system
  labels:
    app.kubernetes.io/name: lakestream-operator
rules:
  - apiGroups: [lakestream.io]
    resources:
      - lakestreamclusters
      - streams
      - tablecatalogs
      - materializationpolicies
      - streamusers
      - streammirrors
    verbs: [get, list, watch]
  - apiGroups: [lakestream.io]
    resources:
      - lakestreamclusters/status
      - streams/status
      - tablecatalogs/status
      - materializationpolicies/status
      - streamusers/status
      - streammirrors/status
      - streams # for the finalizer
    verbs: [patch]
  # Adopting an object changes its owner, and that needs the right to delete it.
  - apiGroups: [""]
    resources: [secrets, services, serviceaccounts]
    verbs: [get, list, watch, create, patch, delete]
  - apiGroups: [apps]
    resources: [statefulsets, deployments]
    verbs: [get, list, watch, create, patch, delete]
  - apiGroups: [policy]
    resources: [poddisruptionbudgets]
    verbs: [get, list, watch, create, patch, delete]
  - apiGroups: [networking.k8s.io]
    resources: [networkpolicies]
    verbs: [get, list, watch, create, patch, delete]
  - apiGroups: [monitoring.coreos.com]
    resources: [podmonitors]
    verbs: [get, create, patch, delete]
  - apiGroups: [""]
    resources: [persistentvolumeclaims]
    verbs: [get, list, watch, create, patch]
  - apiGroups: [""]
    resources: [pods]
    verbs: [get, list, watch, patch]
  - apiGroups: [""]
    resources: [configmaps]
    verbs: [get, list, watch]
  - apiGroups: [""]
    resources: [events]
    verbs: [create]
---
apiVersion: rbac.authorization.k8s.io/v1
kind: ClusterRole
metadata:
  name: lakestream-operator:lakestream-system:zones
  labels:
    app.kubernetes.io/name: lakestream-operator
rules:
  - apiGroups: [""]
    resources: [nodes]
    verbs: [get]
---
apiVersion: rbac.authorization.k8s.io/v1
kind: ClusterRole
metadata:
  name: lakestream-operator:lakestream-system:edit
  labels:
    app.kubernetes.io/name: lakestream-operator
    rbac.authorization.k8s.io/aggregate-to-edit: "true"
rules:
  - apiGroups: [lakestream.io]
    resources:
      - lakestreamclusters
      - lakestreamclusters/scale
      - streams
      - tablecatalogs
      - materializationpolicies
      - streamusers
      - streammirrors
    verbs: [create, update, patch, delete, deletecollection]
---
apiVersion: rbac.authorization.k8s.io/v1
kind: ClusterRole
metadata:
  name: lakestream-operator:lakestream-system:view
  labels:
    app.kubernetes.io/name: lakestream-operator
    rbac.authorization.k8s.io/aggregate-to-view: "true"
rules:
  - apiGroups: [lakestream.io]
    resources:
      - lakestreamclusters
      - lakestreamclusters/scale
      - streams
      - tablecatalogs
      - materializationpolicies
      - streamusers
      - streammirrors
    verbs: [get, list, watch]
---
apiVersion: rbac.authorization.k8s.io/v1
kind: ClusterRoleBinding
metadata:
  name: lakestream-operator:lakestream-system
  labels:
    app.kubernetes.io/name: lakestream-operator
roleRef:
  apiGroup: rbac.authorization.k8s.io
  kind: ClusterRole
  name: lakestream-operator:lakestream-system
subjects:
  - kind: ServiceAccount
    name: lakestream-operator
    namespace: "lakestream-system"
---
apiVersion: rbac.authorization.k8s.io/v1
kind: ClusterRoleBinding
metadata:
  name: lakestream-operator:lakestream-system:zones
  labels:
    app.kubernetes.io/name: lakestream-operator
roleRef:
  apiGroup: rbac.authorization.k8s.io
  kind: ClusterRole
  name: lakestream-operator:lakestream-system:zones
subjects:
  - kind: ServiceAccount
    name: lakestream-operator
    namespace: "lakestream-system"
---
apiVersion: rbac.authorization.k8s.io/v1
kind: Role
metadata:
  name: lakestream-operator:lakestream-system:elect
  namespace: "lakestream-system"
  labels:
    app.kubernetes.io/name: lakestream-operator
rules:
  - apiGroups: [coordination.k8s.io]
    resources: [leases]
    verbs: [create]
  - apiGroups: [coordination.k8s.io]
    resources: [leases]
    resourceNames: [lakestream-operator]
    verbs: [get, update]
---
apiVersion: rbac.authorization.k8s.io/v1
kind: RoleBinding
metadata:
  name: lakestream-operator:lakestream-system:elect
  namespace: "lakestream-system"
  labels:
    app.kubernetes.io/name: lakestream-operator
roleRef:
  apiGroup: rbac.authorization.k8s.io
  kind: Role
  name: lakestream-operator:lakestream-system:elect
subjects:
  - kind: ServiceAccount
    name: lakestream-operator
    namespace: "lakestream-system"
---
apiVersion: apps/v1
kind: Deployment
metadata:
  name: lakestream-operator
  namespace: "lakestream-system"
  labels:
    app.kubernetes.io/name: lakestream-operator
spec:
  replicas: 2
  selector:
    matchLabels:
      app.kubernetes.io/name: lakestream-operator
  template:
    metadata:
      labels:
        app.kubernetes.io/name: lakestream-operator
    spec:
      serviceAccountName: lakestream-operator
      enableServiceLinks: false
      securityContext:
        runAsNonRoot: true
        seccompProfile: {type: RuntimeDefault}
      topologySpreadConstraints:
        - maxSkew: 1
          topologyKey: kubernetes.io/hostname
          whenUnsatisfiable: ScheduleAnyway
          labelSelector:
            matchLabels:
              app.kubernetes.io/name: lakestream-operator
      containers:
        - name: operator
          image: "lakestream:0.1.0"
          imagePullPolicy: IfNotPresent
          args: [operator]
          env:
            - name: LAKESTREAM_IMAGE
              value: "lakestream:0.1.0"
            - name: LAKESTREAM_HOST
              value: 0.0.0.0
            - name: LAKESTREAM_LOG_FORMAT
              value: json
          ports:
            - {name: metrics, containerPort: 9090}
          startupProbe:
            httpGet: {path: /healthz, port: metrics}
            periodSeconds: 1
            timeoutSeconds: 5
            failureThreshold: 300
          livenessProbe:
            httpGet: {path: /healthz, port: metrics}
            timeoutSeconds: 5
            failureThreshold: 6
          readinessProbe:
            httpGet: {path: /readyz, port: metrics}
            periodSeconds: 2
            timeoutSeconds: 5
          resources:
            requests:
              cpu: 50m
              memory: 128Mi
          securityContext:
            allowPrivilegeEscalation: false
            readOnlyRootFilesystem: true
            capabilities: {drop: [ALL]}
          terminationMessagePolicy: FallbackToLogsOnError
