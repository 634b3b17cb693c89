# Generated from the models by `make crds`.
apiVersion: apiextensions.k8s.io/v1
kind: CustomResourceDefinition
metadata:
  name: tablecatalogs.lakestream.io
spec:
  group: lakestream.io
  names:
    kind: TableCatalog
    listKind: TableCatalogList
    plural: tablecatalogs
    singular: tablecatalog
    shortNames:
    - lstc
    categories:
    - lakestream
  scope: Namespaced
  versions:
  - name: v1alpha1
    served: true
    storage: true
    subresources:
      status: {}
    additionalPrinterColumns:
    - name: Cluster
      type: string
      jsonPath: .spec.clusterRef.name
    - name: Type
      type: string
      jsonPath: .spec.type
    - name: Ready
      type: string
      jsonPath: .status.conditions[?(@.type=="Ready")].status
    - name: Reason
      type: string
      jsonPath: .status.conditions[?(@.type=="Ready")].reason
    - name: Message
      type: string
      jsonPath: .status.conditions[?(@.type=="Ready")].message
      priority: 1
    - name: Age
      type: date
      jsonPath: .metadata.creationTimestamp
    schema:
      openAPIV3Schema:
        description: 'A place for tables: an Iceberg catalog, a Delta warehouse, Unity Catalog or ClickHouse.'
        properties:
          apiVersion:
            type: string
          kind:
            type: string
          metadata:
            type: object
          spec:
            description: What is wanted of a table catalog.
            properties:
              clusterRef:
                description: The cluster, which must be in this namespace. Immutable.
                properties:
                  name:
                    description: The LakestreamCluster's name.
                    maxLength: 253
                    pattern: ^[a-z0-9]([-a-z0-9]*[a-z0-9])?(\.[a-z0-9]([-a-z0-9]*[a-z0-9])?)*$
                    type: string
                  namespace:
                    description: 'The LakestreamCluster''s namespace. Default: this resource''s own.'
                    maxLength: 63
                    pattern: ^[a-z0-9]([-a-z0-9]*[a-z0-9])?$
                    type: string
                required:
                - name
                type: object
              type:
                description: ICEBERG, DELTA, DELTA_UC, CLICKHOUSE, NONE (compacted objects only), or the
                  name of a sink that is installed in the image. Immutable.
                maxLength: 63
                pattern: ^[A-Z][A-Z0-9_]*$
                type: string
              connection:
                description: 'ICEBERG: PyIceberg''s catalog properties; empty for the built-in catalog.
                  DELTA: `warehouse`; empty for the cluster''s object store. DELTA_UC: `uri`, `catalog`,
                  `token`. CLICKHOUSE: `dsn`, `user`, `password`. Secret values go in `connectionFrom`.'
                additionalProperties:
                  x-kubernetes-preserve-unknown-fields: true
                type: object
              connectionFrom:
                description: Connection keys whose values come from Secrets. They never reach the metadata
                  store.
                additionalProperties:
                  description: Where a connection setting's value is kept.
                  properties:
                    secretKeyRef:
                      description: The Secret key that holds the value.
                      properties:
                        name:
                          description: The name of an object in this resource's namespace.
                          maxLength: 253
                          pattern: ^[a-z0-9]([-a-z0-9]*[a-z0-9])?(\.[a-z0-9]([-a-z0-9]*[a-z0-9])?)*$
                          type: string
                        key:
                          description: The key that holds the value.
                          maxLength: 253
                          pattern: ^[-._a-zA-Z0-9]+$
                          type: string
                      required:
                      - name
                      - key
                      type: object
                  required:
                  - secretKeyRef
                  type: object
                type: object
              access:
                description: 'Where other namespaces'' policies may write. Default: only the table namespace
                  of their own name.'
                items:
                  description: The table namespaces to which one Kubernetes namespace may write.
                  properties:
                    namespace:
                      description: The Kubernetes namespace whose policies this entry is for.
                      maxLength: 63
                      pattern: ^[a-z0-9]([-a-z0-9]*[a-z0-9])?$
                      type: string
                    tableNamespaces:
                      description: The table namespaces that they may write to; `*` for all.
                      items:
                        maxLength: 1024
                        minLength: 1
                        type: string
                      maxItems: 256
                      type: array
                  required:
                  - namespace
                  - tableNamespaces
                  type: object
                type: array
              allowedOverrides:
                description: 'The connection keys that a policy may override. Default: none.'
                items:
                  maxLength: 1024
                  minLength: 1
                  type: string
                type: array
              properties:
                description: Set on the tables that it creates.
                type: object
                additionalProperties:
                  x-kubernetes-preserve-unknown-fields: true
              suspend:
                description: The operator leaves this resource alone; data keeps flowing.
                type: boolean
            required:
            - clusterRef
            - type
            type: object
            x-kubernetes-validations:
            - fieldPath: .clusterRef
              message: clusterRef cannot change; create another resource instead
              rule: self.clusterRef == oldSelf.clusterRef
            - fieldPath: .type
              message: type cannot change; create another TableCatalog
              rule: self.type == oldSelf.type
          status:
            description: What the operator found.
            properties:
              observedGeneration:
                description: The generation that the operator last acted on; -1 until it has.
                type: integer
              conditions:
                description: Ready, Reconciling and Stalled, as kstatus defines them.
                items:
                  description: One condition of a resource's status.
                  properties:
                    type:
                      description: Ready, Reconciling or Stalled.
                      type: string
                    status:
                      description: True, False or Unknown.
                      type: string
                    reason:
                      description: The cause, as one word for programs.
                      type: string
                    message:
                      description: The cause, and what to do, for people.
                      type: string
                    observedGeneration:
                      description: The generation that this condition describes.
                      type: integer
                    lastTransitionTime:
                      description: When `status` last changed.
                      type: string
                  required:
                  - type
                  - status
                  type: object
                type: array
                x-kubernetes-list-type: map
                x-kubernetes-list-map-keys:
                - type
            type: object
            default:
              observedGeneration: -1
        required:
        - spec
        type: object
