# Policy-resolution cases. Names and values are invented. Expected results were derived (model-labelled) from
# the Ursa 1.0 rules; they were NOT produced by running Ursa.
#
# expected is exactly one of:
#   {notMaterialized: true}
#   {error: <label>}          the reference raises one invalid-argument error; the labels are ours
#   {catalog, table, effective?, absent?}
# effective: dotted path into the effective policy -> value, compared for exact equality.
# absent:    dotted paths that must be unset (resolution never fills in defaults).
# An omitted policy is "no policy"; {} is a policy that exists but sets nothing.
# inferred: the expectation rests on the stated inference rather than on a rule read directly.
cases:
  # ---- is the stream materialized at all?
  - name: no-policy-at-any-level
    catalogs: [{name: harbor, type: ICEBERG}]
    stream: {namespace: fleet, name: pings, properties: {}}
    expected: {notMaterialized: true}

  - name: namespace-policy-alone-materializes-and-adds-no-defaults
    namespacePolicy: {catalogRef: harbor}
    catalogs: [{name: harbor, type: ICEBERG}]
    stream: {namespace: fleet, name: pings, properties: {}}
    expected:
      catalog: harbor
      table: {namespace: fleet, name: pings}
      effective: {catalogRef: harbor, tableIdentifier: {namespace: fleet, name: pings}, connectionOverrides: {}}
      absent: [enabled, tableNaming, framework, evolution, primaryKey, baseSchemaVersion, table]

  - name: stream-policy-alone-materializes
    streamPolicy: {catalogRef: quay, baseSchemaVersion: 4}
    catalogs: [{name: quay, type: DELTA_UC}]
    stream: {namespace: fleet, name: refuels, properties: {}}
    expected:
      catalog: quay
      table: {namespace: fleet, name: refuels}
      effective: {baseSchemaVersion: 4}

  - name: enabled-true-without-catalog-ref-does-nothing
    streamPolicy: {enabled: true, tableIdentifier: {namespace: marts, name: trips}}
    catalogs: [{name: harbor, type: ICEBERG}]
    stream: {namespace: fleet, name: trips, properties: {}}
    expected: {notMaterialized: true}

  - name: stream-opts-out
    namespacePolicy: {catalogRef: harbor, enabled: true}
    streamPolicy: {enabled: false}
    catalogs: [{name: harbor, type: ICEBERG}]
    stream: {namespace: fleet, name: debug, properties: {}}
    expected: {notMaterialized: true}

  - name: namespace-enabled-false-is-carried-but-has-no-effect
    namespacePolicy: {catalogRef: harbor, enabled: false}
    catalogs: [{name: harbor, type: ICEBERG}]
    stream: {namespace: fleet, name: pings, properties: {}}
    expected:
      catalog: harbor
      table: {namespace: fleet, name: pings}
      effective: {enabled: false}

  - name: stream-catalog-ref-wins-and-other-fields-still-inherit
    namespacePolicy: {catalogRef: harbor, primaryKey: [vin], baseSchemaVersion: 2}
    streamPolicy: {catalogRef: beacon, baseSchemaVersion: 7}
    catalogs: [{name: harbor, type: ICEBERG}, {name: beacon, type: CLICKHOUSE}]
    stream: {namespace: fleet, name: vehicles, properties: {}}
    expected:
      catalog: beacon
      table: {namespace: fleet, name: vehicles}
      effective: {catalogRef: beacon, primaryKey: [vin], baseSchemaVersion: 7}

  - name: unregistered-stream-catalog-does-not-fall-back-to-namespace-catalog
    namespacePolicy: {catalogRef: harbor}
    streamPolicy: {catalogRef: sunk}
    catalogs: [{name: harbor, type: ICEBERG}]
    stream: {namespace: fleet, name: pings, properties: {}}
    expected: {notMaterialized: true}

  - name: none-catalog-resolves-like-any-other
    namespacePolicy: {catalogRef: harbor}
    streamPolicy: {catalogRef: logonly}
    catalogs: [{name: harbor, type: ICEBERG}, {name: logonly, type: NONE}]
    stream: {namespace: fleet, name: firmware, properties: {}}
    expected:
      catalog: logonly
      table: {namespace: fleet, name: firmware}

  # ---- cluster default
  - name: cluster-default-stands-in-for-missing-namespace-policy
    clusterDefault:
      catalogRef: harbor
      tableNaming: {tableNamespacePrefix: landing, tableNameTemplate: "${stream.namespace}_${stream.name}"}
      table: {compression: GZIP}
    streamPolicy: {table: {targetFileSizeBytes: 33554432}}
    catalogs: [{name: harbor, type: ICEBERG}]
    stream: {namespace: orchard, name: harvests, properties: {}}
    expected:
      catalog: harbor
      table: {namespace: landing, name: orchard_harvests}
      effective: {table: {compression: GZIP, targetFileSizeBytes: 33554432}}

  - name: cluster-default-is-not-merged-with-namespace-policy
    clusterDefault:
      catalogRef: harbor
      tableNaming: {tableNameTemplate: "all_${stream.name}"}
      table: {compression: GZIP}
    namespacePolicy: {catalogRef: dock}
    catalogs: [{name: harbor, type: ICEBERG}, {name: dock, type: DELTA}]
    stream: {namespace: orchard, name: harvests, properties: {}}
    expected:
      catalog: dock
      table: {namespace: orchard, name: harvests}
      absent: [table, tableNaming]

  - name: empty-namespace-policy-hides-cluster-default
    inferred: a policy that exists but sets nothing does not count as missing
    clusterDefault: {catalogRef: harbor}
    namespacePolicy: {}
    catalogs: [{name: harbor, type: ICEBERG}]
    stream: {namespace: orchard, name: harvests, properties: {}}
    expected: {notMaterialized: true}

  # ---- naming
  - name: logical-name-beats-kafka-topic-name
    namespacePolicy: {catalogRef: harbor}
    catalogs: [{name: harbor, type: ICEBERG}]
    stream:
      namespace: default
      name: tolls-topic-id-Zk3q
      properties: {lakestream.source.logical.name: tolls, lakestream.kafka.topic.name: tolls_old}
    expected:
      catalog: harbor
      table: {namespace: default, name: tolls}

  - name: blank-logical-name-falls-to-kafka-topic-name-unsanitized
    namespacePolicy: {catalogRef: harbor}
    catalogs: [{name: harbor, type: ICEBERG}]
    stream:
      namespace: default
      name: Road.Tolls-v2-topic-id-Zk3q
      properties: {lakestream.source.logical.name: "  ", lakestream.kafka.topic.name: Road.Tolls-v2}
    expected:
      catalog: harbor
      table: {namespace: default, name: Road.Tolls-v2}

  - name: template-with-all-four-variables
    namespacePolicy:
      catalogRef: harbor
      tableNaming:
        tableNameTemplate: "${stream.namespace}__${stream.logicalName}__${stream.property.site.code}__${stream.name}"
    catalogs: [{name: harbor, type: ICEBERG}]
    stream:
      namespace: orchard
      name: frost-77
      properties: {lakestream.source.logical.name: frost, site.code: n4}
    expected:
      catalog: harbor
      table: {namespace: orchard, name: orchard__frost__n4__frost-77}

  - name: namespace-prefix-replaces-the-namespace-and-is-literal
    namespacePolicy:
      catalogRef: harbor
      tableNaming: {tableNamespacePrefix: "raw_${stream.namespace}", tableNameTemplate: "${stream.logicalName}"}
    catalogs: [{name: harbor, type: ICEBERG}]
    stream: {namespace: orchard, name: frost, properties: {}}
    expected:
      catalog: harbor
      table: {namespace: "raw_${stream.namespace}", name: frost}

  - name: substitution-is-single-pass-and-unclosed-variables-stay-literal
    namespacePolicy:
      catalogRef: harbor
      tableNaming: {tableNameTemplate: "${stream.property.label}_${stream.name"}
    catalogs: [{name: harbor, type: ICEBERG}]
    stream: {namespace: orchard, name: frost, properties: {label: "${stream.name}"}}
    expected:
      catalog: harbor
      table: {namespace: orchard, name: "${stream.name}_${stream.name"}

  - name: template-variables-are-case-sensitive
    namespacePolicy:
      catalogRef: harbor
      tableNaming: {tableNameTemplate: "${stream.logicalname}"}
    catalogs: [{name: harbor, type: ICEBERG}]
    stream: {namespace: orchard, name: frost, properties: {}}
    expected: {error: unknownVariable}

  - name: template-property-missing
    namespacePolicy:
      catalogRef: harbor
      tableNaming: {tableNameTemplate: "${stream.property.grower}_yield"}
    catalogs: [{name: harbor, type: ICEBERG}]
    stream: {namespace: orchard, name: harvests, properties: {Grower: ines}}
    expected: {error: missingProperty}

  - name: template-property-blank
    namespacePolicy:
      catalogRef: harbor
      tableNaming: {tableNameTemplate: "${stream.property.grower}_yield"}
    catalogs: [{name: harbor, type: ICEBERG}]
    stream: {namespace: orchard, name: harvests, properties: {grower: " "}}
    expected: {error: missingProperty}

  - name: whitespace-only-template
    namespacePolicy:
      catalogRef: harbor
      tableNaming: {tableNameTemplate: "  "}
    catalogs: [{name: harbor, type: ICEBERG}]
    stream: {namespace: orchard, name: harvests, properties: {}}
    expected: {error: blankTableName}

  - name: explicit-identifier-skips-a-broken-template
    namespacePolicy:
      catalogRef: harbor
      tableNaming: {tableNamespacePrefix: landing, tableNameTemplate: "${nonsense}"}
    streamPolicy: {tableIdentifier: {namespace: marts, name: crop_totals}}
    catalogs: [{name: harbor, type: ICEBERG}]
    stream: {namespace: orchard, name: harvests, properties: {}}
    expected:
      catalog: harbor
      table: {namespace: marts, name: crop_totals}
      effective: {tableNaming: {tableNamespacePrefix: landing, tableNameTemplate: "${nonsense}"}}

  - name: opt-out-comes-before-naming-errors
    namespacePolicy: {catalogRef: harbor, tableNaming: {tableNameTemplate: "${nonsense}"}}
    streamPolicy: {enabled: false}
    catalogs: [{name: harbor, type: ICEBERG}]
    stream: {namespace: orchard, name: harvests, properties: {}}
    expected: {notMaterialized: true}

  - name: unregistered-catalog-comes-before-naming-errors
    namespacePolicy: {catalogRef: sunk, tableNaming: {tableNameTemplate: "${nonsense}"}}
    catalogs: [{name: harbor, type: ICEBERG}]
    stream: {namespace: orchard, name: harvests, properties: {}}
    expected: {notMaterialized: true}

  - name: none-catalog-still-evaluates-naming
    namespacePolicy: {catalogRef: logonly, tableNaming: {tableNameTemplate: "${nonsense}"}}
    catalogs: [{name: logonly, type: NONE}]
    stream: {namespace: orchard, name: harvests, properties: {}}
    expected: {error: unknownVariable}

  # ---- fields that belong to one level only
  - name: namespace-identifier-and-stream-naming-are-both-ignored
    namespacePolicy: {catalogRef: harbor, tableIdentifier: {namespace: marts, name: everything}}
    streamPolicy: {tableNaming: {tableNamespacePrefix: mine, tableNameTemplate: "x_${stream.name}"}}
    catalogs: [{name: harbor, type: ICEBERG}]
    stream: {namespace: library, name: loans, properties: {}}
    expected:
      catalog: harbor
      table: {namespace: library, name: loans}
      effective: {tableIdentifier: {namespace: library, name: loans}}
      absent: [tableNaming]

  - name: namespace-connection-overrides-are-dropped
    namespacePolicy: {catalogRef: beacon, connectionOverrides: {user: librarian}}
    catalogs: [{name: beacon, type: CLICKHOUSE}]
    stream: {namespace: library, name: loans, properties: {}}
    expected:
      catalog: beacon
      table: {namespace: library, name: loans}
      effective: {connectionOverrides: {}}

  - name: stream-connection-overrides-are-not-merged-with-namespace-ones
    namespacePolicy: {catalogRef: beacon, connectionOverrides: {user: librarian, password-ref: "secret://desk"}}
    streamPolicy: {connectionOverrides: {user: archivist}}
    catalogs: [{name: beacon, type: CLICKHOUSE}]
    stream: {namespace: library, name: loans, properties: {}}
    expected:
      catalog: beacon
      table: {namespace: library, name: loans}
      effective: {connectionOverrides: {user: archivist}}

  # ---- merging
  - name: lists-are-replaced-whole
    namespacePolicy:
      catalogRef: harbor
      primaryKey: [branch, card]
      table:
        partitionBy: [{column: lent_at, transform: MONTH}, {column: branch, transform: IDENTITY}]
        sortBy: [{column: lent_at, direction: DESC, nullsFirst: false}]
    streamPolicy:
      primaryKey: [isbn]
      table:
        partitionBy: [{column: isbn, transform: BUCKET, parameter: "12"}]
    catalogs: [{name: harbor, type: ICEBERG}]
    stream: {namespace: library, name: titles, properties: {}}
    expected:
      catalog: harbor
      table: {namespace: library, name: titles}
      effective:
        primaryKey: [isbn]
        table.partitionBy: [{column: isbn, transform: BUCKET, parameter: "12"}]
        table.sortBy: [{column: lent_at, direction: DESC, nullsFirst: false}]

  - name: empty-list-false-and-zero-are-real-overrides
    namespacePolicy:
      catalogRef: harbor
      primaryKey: [card]
      framework: {paused: true, commit: {maxRetries: 6}}
      table: {partitionBy: [{column: lent_at, transform: DAY}]}
    streamPolicy:
      primaryKey: []
      framework: {paused: false, commit: {maxRetries: 0}}
      table: {partitionBy: []}
    catalogs: [{name: harbor, type: ICEBERG}]
    stream: {namespace: library, name: visits, properties: {}}
    expected:
      catalog: harbor
      table: {namespace: library, name: visits}
      effective: {primaryKey: [], table.partitionBy: [], framework.paused: false, framework.commit.maxRetries: 0}

  - name: framework-and-commit-merge-per-field
    namespacePolicy:
      catalogRef: beacon
      framework: {writeMode: APPEND, startPosition: LATEST, commit: {maxRetries: 6, batchSize: 400}}
    streamPolicy:
      framework: {writeMode: CDC, commit: {batchSize: 25, retryDelayMs: 750}}
    catalogs: [{name: beacon, type: CLICKHOUSE}]
    stream: {namespace: library, name: members, properties: {}}
    expected:
      catalog: beacon
      table: {namespace: library, name: members}
      effective:
        framework: {writeMode: CDC, startPosition: LATEST, commit: {maxRetries: 6, batchSize: 25, retryDelayMs: 750}}

  - name: error-handling-is-replaced-whole
    namespacePolicy:
      catalogRef: harbor
      framework: {errorHandling: {mode: SKIP, dlqTopic: library-rejects}}
    streamPolicy:
      framework: {errorHandling: {mode: SUSPEND}}
    catalogs: [{name: harbor, type: ICEBERG}]
    stream: {namespace: library, name: fines, properties: {}}
    expected:
      catalog: harbor
      table: {namespace: library, name: fines}
      effective: {framework.errorHandling: {mode: SUSPEND}}
      absent: [framework.errorHandling.dlqTopic]

  - name: evolution-and-retention-merge-per-field
    namespacePolicy:
      catalogRef: dock
      evolution: {addColumn: true, widenType: true}
      table: {compression: SNAPPY, retention: {maxSnapshots: 40, snapshotRetentionMs: 7200000}}
    streamPolicy:
      evolution: {widenType: false, dropColumn: true}
      table: {retention: {maxSnapshots: 3, rowRetentionMs: 900000}}
    catalogs: [{name: dock, type: DELTA}]
    stream: {namespace: library, name: holds, properties: {}}
    expected:
      catalog: dock
      table: {namespace: library, name: holds}
      effective:
        evolution: {addColumn: true, widenType: false, dropColumn: true}
        table.compression: SNAPPY
        table.retention: {maxSnapshots: 3, snapshotRetentionMs: 7200000, rowRetentionMs: 900000}

  - name: paused-upsert-without-a-key-still-resolves
    namespacePolicy: {catalogRef: harbor, framework: {paused: true}}
    streamPolicy: {framework: {writeMode: UPSERT}}
    catalogs: [{name: harbor, type: ICEBERG}]
    stream: {namespace: library, name: shelves, properties: {}}
    expected:
      catalog: harbor
      table: {namespace: library, name: shelves}
      effective: {framework: {paused: true, writeMode: UPSERT}}
      absent: [primaryKey]
