# A cluster is its `namespace` and `app_kubernetes_io_instance`, which its PodMonitor adds.
# `x unless x offset` counts the first value of a new series, which `increase` misses.
# Everything below `spec:` is a rule file for a Prometheus without the Prometheus operator.
apiVersion: monitoring.coreos.com/v1
kind: PrometheusRule
metadata:
  name: lakestream
spec:
  groups:
    - name: lakestream-brokers
      rules:
        - alert: LakestreamBrokersDown
          expr: |
            max by (namespace, app_kubernetes_io_instance)
              (max_over_time(lakestream_role_info{role="broker"}[1d]))
            unless max by (namespace, app_kubernetes_io_instance) (lakestream_role_info{role="broker"})
          for: 2m
          labels: {severity: critical}
          annotations:
            summary: >-
              {{ $labels.namespace }}/{{ $labels.app_kubernetes_io_instance }} has no broker.
            runbook_url: docs/monitoring.md#lakestreambrokersdown
        - alert: LakestreamAppendsFailing
          expr: |
            sum by (namespace, app_kubernetes_io_instance) (rate(lakestream_kafka_produce_errors_total{
              error=~"KAFKA_STORAGE_ERROR|REQUEST_TIMED_OUT|UNKNOWN_SERVER_ERROR"
            }[2m])) > 0
          for: 5m
          labels: {severity: critical}
          annotations:
            summary: >-
              {{ $labels.namespace }}/{{ $labels.app_kubernetes_io_instance }}
              cannot store what producers send.
            runbook_url: docs/monitoring.md#lakestreamappendsfailing
        - alert: LakestreamProduceSlow
          expr: |
            histogram_quantile(0.99, sum by (namespace, app_kubernetes_io_instance, le)
              (rate(lakestream_kafka_request_duration_seconds_bucket{api="Produce"}[5m]))) > 2.5
          for: 10m
          labels: {severity: warning}
          annotations:
            summary: >-
              {{ $labels.namespace }}/{{ $labels.app_kubernetes_io_instance }}
              takes over 2.5 s to acknowledge some writes.
            runbook_url: docs/monitoring.md#lakestreamproduceslow
        - alert: LakestreamGroupFallingBehind
          expr: |
            max by (namespace, app_kubernetes_io_instance, owner, group)
              (min_over_time(lakestream_group_lag_records[10m]))
            > 10000 + max by (namespace, app_kubernetes_io_instance, owner, group)
              (max_over_time(lakestream_group_lag_records[10m] offset 20m))
          for: 15m
          labels: {severity: warning}
          annotations:
            summary: >-
              Group {{ $labels.group }} of {{ $labels.namespace }}/{{ $labels.app_kubernetes_io_instance }}
              keeps falling behind.
            runbook_url: docs/monitoring.md#lakestreamgroupfallingbehind
        - alert: LakestreamCertificateNotLoaded
          expr: |
            sum by (namespace, app_kubernetes_io_instance) (
              (lakestream_tls_reloads_total{outcome="failed"}
                unless lakestream_tls_reloads_total{outcome="failed"} offset 1h)
              or increase(lakestream_tls_reloads_total{outcome="failed"}[1h])
            ) > 0
            unless sum by (namespace, app_kubernetes_io_instance) (
              (lakestream_tls_reloads_total{outcome="loaded"}
                unless lakestream_tls_reloads_total{outcome="loaded"} offset 1h)
              or increase(lakestream_tls_reloads_total{outcome="loaded"}[1h])
            ) > 0
          for: 10m
          labels: {severity: warning}
          annotations:
            summary: >-
              {{ $labels.namespace }}/{{ $labels.app_kubernetes_io_instance }}
              could not load its new certificate.
            runbook_url: docs/monitoring.md#lakestreamcertificatenotloaded
    - name: lakestream-storage
      rules:
        - alert: LakestreamMetadataStoreFailing
          expr: |
            sum by (namespace, app_kubernetes_io_instance) (rate(lakestream_metadata_failures_total[5m]))
            / sum by (namespace, app_kubernetes_io_instance)
              (rate(lakestream_metadata_transaction_duration_seconds_count[5m])) > 0.05
          for: 5m
          labels: {severity: critical}
          annotations:
            summary: >-
              Over 5% of the database transactions of {{ $labels.namespace }}/{{ $labels.app_kubernetes_io_instance }}
              fail.
            runbook_url: docs/monitoring.md#lakestreammetadatastorefailing
        - alert: LakestreamObjectStoreFailing
          expr: |
            sum by (namespace, app_kubernetes_io_instance) (rate(lakestream_object_store_failures_total[5m]))
            / sum by (namespace, app_kubernetes_io_instance)
              (rate(lakestream_object_store_call_duration_seconds_count[5m])) > 0.05
          for: 5m
          labels: {severity: critical}
          annotations:
            summary: >-
              Over 5% of the object store calls of {{ $labels.namespace }}/{{ $labels.app_kubernetes_io_instance }}
              fail.
            runbook_url: docs/monitoring.md#lakestreamobjectstorefailing
        - alert: LakestreamObjectDamaged
          expr: |
            sum by (namespace, app_kubernetes_io_instance)
              (increase(lakestream_damaged_reads_total[15m])) > 0
          labels: {severity: critical}
          annotations:
            summary: >-
              {{ $labels.namespace }}/{{ $labels.app_kubernetes_io_instance }}
              has a missing or corrupt object.
            runbook_url: docs/monitoring.md#lakestreamobjectdamaged
        - alert: LakestreamJournalBehind
          expr: |
            max by (namespace, app_kubernetes_io_instance) (lakestream_journal_lag_seconds) > 30
          for: 5m
          labels: {severity: critical}
          annotations:
            summary: >-
              {{ $labels.namespace }}/{{ $labels.app_kubernetes_io_instance }}
              has changes that are in its database alone.
            runbook_url: docs/monitoring.md#lakestreamjournalbehind
        - alert: LakestreamJournalNotBegun
          expr: |
            max by (namespace, app_kubernetes_io_instance) (lakestream_journal_checkpoint_timestamp_seconds) == 0
            and count by (namespace, app_kubernetes_io_instance) (lakestream_role_info)
          for: 30m
          labels: {severity: warning}
          annotations:
            summary: >-
              {{ $labels.namespace }}/{{ $labels.app_kubernetes_io_instance }}
              could not be rebuilt from its bucket: its journal has no checkpoint.
            runbook_url: docs/monitoring.md#lakestreamjournalnotbegun
        - alert: LakestreamCheckpointOverdue
          expr: |
            max by (namespace, app_kubernetes_io_instance) (lakestream_journal_cut_timestamp_seconds)
            - max by (namespace, app_kubernetes_io_instance) (lakestream_journal_checkpoint_timestamp_seconds > 0)
            > 7200
          for: 15m
          labels: {severity: warning}
          annotations:
            summary: >-
              {{ $labels.namespace }}/{{ $labels.app_kubernetes_io_instance }}
              is over an hour late with a checkpoint of its journal.
            runbook_url: docs/monitoring.md#lakestreamcheckpointoverdue
        - alert: LakestreamCompactorsDown
          expr: |
            count by (namespace, app_kubernetes_io_instance) (lakestream_role_info)
            unless count by (namespace, app_kubernetes_io_instance) (lakestream_role_info{role="compactor"})
          for: 10m
          labels: {severity: warning}
          annotations:
            summary: >-
              {{ $labels.namespace }}/{{ $labels.app_kubernetes_io_instance }} has no compactor.
            runbook_url: docs/monitoring.md#lakestreamcompactorsdown
        - alert: LakestreamCompactionBehind
          expr: |
            max by (namespace, app_kubernetes_io_instance) (lakestream_compaction_lag_seconds) > 900
          for: 10m
          labels: {severity: warning}
          annotations:
            summary: >-
              {{ $labels.namespace }}/{{ $labels.app_kubernetes_io_instance }}
              has records that have waited over 15 minutes for compaction.
            runbook_url: docs/monitoring.md#lakestreamcompactionbehind
        - alert: LakestreamGcStopped
          expr: |
            count by (namespace, app_kubernetes_io_instance) (lakestream_role_info)
            unless time() - max by (namespace, app_kubernetes_io_instance)
              (lakestream_gc_last_pass_timestamp_seconds) < 3600
          for: 30m
          labels: {severity: warning}
          annotations:
            summary: >-
              GC of {{ $labels.namespace }}/{{ $labels.app_kubernetes_io_instance }}
              is not finishing its passes.
            runbook_url: docs/monitoring.md#lakestreamgcstopped
    - name: lakestream-tables
      rules:
        - alert: LakestreamTableBehind
          expr: |
            max by (namespace, app_kubernetes_io_instance, catalog)
              (lakestream_table_lag_seconds) > 900
          for: 10m
          labels: {severity: warning}
          annotations:
            summary: >-
              A table of {{ $labels.namespace }}/{{ $labels.app_kubernetes_io_instance }}
              in {{ $labels.catalog }} is over 15 minutes behind.
            runbook_url: docs/monitoring.md#lakestreamtablebehind
        - alert: LakestreamTableStopped
          expr: |
            max by (namespace, app_kubernetes_io_instance, catalog, state)
              (lakestream_table_streams{state=~"DEGRADED|SUSPENDED"}) > 0
          for: 10m
          labels: {severity: warning}
          annotations:
            summary: >-
              A table of {{ $labels.namespace }}/{{ $labels.app_kubernetes_io_instance }}
              in {{ $labels.catalog }} is {{ $labels.state }}.
            runbook_url: docs/monitoring.md#lakestreamtablestopped
        - alert: LakestreamTablePolicyMissing
          expr: |
            max by (namespace, app_kubernetes_io_instance) (lakestream_held_tables) > 0
          for: 10m
          labels: {severity: warning}
          annotations:
            summary: >-
              A table of {{ $labels.namespace }}/{{ $labels.app_kubernetes_io_instance }}
              has lost its policy, and the records that it lacks are kept for only seven days.
            runbook_url: docs/monitoring.md#lakestreamtablepolicymissing
        - alert: LakestreamCatalogUnreachable
          expr: |
            min by (namespace, app_kubernetes_io_instance, catalog) (lakestream_table_catalog_up) == 0
          for: 10m
          labels: {severity: warning}
          annotations:
            summary: >-
              {{ $labels.namespace }}/{{ $labels.app_kubernetes_io_instance }}
              cannot reach the table catalog {{ $labels.catalog }}.
            runbook_url: docs/monitoring.md#lakestreamcatalogunreachable
        - alert: LakestreamRecordsLeftOut
          expr: |
            sum by (namespace, app_kubernetes_io_instance, catalog, outcome) (
              (lakestream_table_records_total{outcome=~"dead_letter|missed"}
                unless lakestream_table_records_total{outcome=~"dead_letter|missed"} offset 15m)
              or increase(lakestream_table_records_total{outcome=~"dead_letter|missed"}[15m])
            ) > 0
          labels: {severity: warning}
          annotations:
            summary: >-
              Records of {{ $labels.namespace }}/{{ $labels.app_kubernetes_io_instance }}
              did not reach their table in {{ $labels.catalog }} ({{ $labels.outcome }}).
            runbook_url: docs/monitoring.md#lakestreamrecordsleftout
        - alert: LakestreamRecordsDoNotFit
          expr: |
            max by (namespace, app_kubernetes_io_instance, stream, kind, field, hint)
              (lakestream_table_misfit_ratio) >= 0.01
          for: 5m
          labels: {severity: warning}
          annotations:
            summary: >-
              In {{ $labels.namespace }}/{{ $labels.app_kubernetes_io_instance }},
              {{ $value | humanizePercentage }} of the recent records of {{ $labels.stream }}
              {{ if eq $labels.kind "BadRecords" }}are bad{{ else }}have rescued values{{ end
              }}{{ with $labels.field }}, most often for the field {{ . }}{{ end
              }}.{{ with $labels.hint }} Add {{ . }} to the policy's columns.{{ end }}
            runbook_url: docs/monitoring.md#lakestreamrecordsdonotfit
    - name: lakestream-mirrors
      rules:
        - alert: LakestreamMirrorBehind
          expr: |
            max by (namespace, app_kubernetes_io_instance, mirror) (lakestream_mirror_lag_seconds) > 900
          for: 10m
          labels: {severity: warning}
          annotations:
            summary: >-
              The mirror {{ $labels.mirror }} of
              {{ $labels.namespace }}/{{ $labels.app_kubernetes_io_instance }}
              is {{ $value | humanizeDuration }} behind its source.
            runbook_url: docs/monitoring.md#lakestreammirrorbehind
        # A deleted mirror's series end too, but then no StreamMirror is left that is not Ready.
        - alert: LakestreamMirrorStopped
          expr: |
            count by (namespace, app_kubernetes_io_instance, mirror) (
              lakestream_mirror_source_up == 0
              or lakestream_mirror_topic_state{state=~"Conflict|Failed"} == 1
              or lakestream_mirror_problems == 1
            ) or (
              count by (namespace, app_kubernetes_io_instance, mirror)
                (max_over_time(lakestream_mirror_source_up[1d]))
              unless count by (namespace, app_kubernetes_io_instance, mirror) (lakestream_mirror_source_up)
              and on () lakestream_operator_resources{kind="StreamMirror", ready="false"} > 0
            )
          for: 10m
          labels: {severity: warning}
          annotations:
            summary: >-
              The mirror {{ $labels.mirror }} of
              {{ $labels.namespace }}/{{ $labels.app_kubernetes_io_instance }}
              is not copying all that it should.
            runbook_url: docs/monitoring.md#lakestreammirrorstopped
        - alert: LakestreamMirrorMissedRecords
          expr: |
            max by (namespace, app_kubernetes_io_instance, mirror, topic) (lakestream_mirror_missed_offsets) > 0
            unless max by (namespace, app_kubernetes_io_instance, mirror, topic) (lakestream_mirror_missed_offsets)
              <= max by (namespace, app_kubernetes_io_instance, mirror, topic) (lakestream_mirror_missed_offsets offset 1h)
          labels: {severity: warning}
          annotations:
            summary: >-
              The source of {{ $labels.topic }} deleted records before
              {{ $labels.namespace }}/{{ $labels.app_kubernetes_io_instance }} had copied them.
            runbook_url: docs/monitoring.md#lakestreammirrormissedrecords
        - alert: LakestreamMirrorSourceGrew
          expr: |
            max by (namespace, app_kubernetes_io_instance, mirror, topic)
              (lakestream_mirror_grown_after_promotion_offsets) > 0
          labels: {severity: critical}
          annotations:
            summary: >-
              A producer has written to the source of {{ $labels.topic }} since
              {{ $labels.namespace }}/{{ $labels.app_kubernetes_io_instance }} promoted it.
            runbook_url: docs/monitoring.md#lakestreammirrorsourcegrew
    - name: lakestream-operator
      rules:
        - alert: LakestreamOperatorDown
          expr: |
            max by (namespace) (max_over_time(lakestream_operator_leader[1d]))
            unless max by (namespace) (lakestream_operator_leader == 1)
          for: 5m
          labels: {severity: warning}
          annotations:
            summary: >-
              No operator leads in {{ $labels.namespace }}.
            runbook_url: docs/monitoring.md#lakestreamoperatordown
        - alert: LakestreamReconcilesFailing
          expr: |
            sum by (namespace) (rate(lakestream_operator_reconciles_total{outcome="error"}[5m]))
            / sum by (namespace) (rate(lakestream_operator_reconciles_total[5m])) > 0.1
          for: 15m
          labels: {severity: warning}
          annotations:
            summary: >-
              Over 10% of the passes of the operator in {{ $labels.namespace }} fail.
            runbook_url: docs/monitoring.md#lakestreamreconcilesfailing
        - alert: LakestreamResourcesNotReady
          expr: |
            max by (namespace, kind) (lakestream_operator_resources{ready="false"}) > 0
          for: 15m
          labels: {severity: warning}
          annotations:
            summary: >-
              A {{ $labels.kind }} is not Ready.
            runbook_url: docs/monitoring.md#lakestreamresourcesnotready
