# For `promtool test rules`: a sound cluster raises no alert, and each fault raises its own.
rule_files: [../contrib/systemd/alerts.yml]
tests:
  - name: a busy and sound cluster
    interval: 1m
    input_series:
      - {series: sector_master_serving, values: 1x180}
      - {series: 'up{job="sector", instance="mount"}', values: 1x180}
      - {series: 'sector_master_connected{instance="mount"}', values: 1x180}
      - {series: 'sector_extents{health="under-replicated"}', values: 5x50 0 5x50 0 5x50 0 5x30}
      - {series: sector_metadata_commits_total, values: 10+10x180}
      - {series: sector_backup_lag_commits, values: 2x180}
      - {series: sector_warnings, values: 0x170 1x10}
    promql_expr_test:
      - {expr: 'ALERTS{alertstate="firing"}', eval_time: 3h, exp_samples: []}
  - name: the backup stops, repair is stuck, and then the master goes
    interval: 1m
    input_series:
      - {series: sector_master_serving, values: 1x150 0x30}
      - {series: 'up{job="sector", instance="mount"}', values: 1x180}
      - {series: 'sector_extents{health="under-replicated"}', values: 5x180}
      - {series: sector_metadata_commits_total, values: 10+10x180}
      - {series: sector_backup_lag_commits, values: 0+10x180}
      - {series: sector_warnings, values: 1x180}
    promql_expr_test:
      - expr: count by (alertname) (ALERTS{alertstate="firing"})
        eval_time: 3h
        exp_samples:
          - {labels: '{alertname="SectorBackupStalled"}', value: 1}
          - {labels: '{alertname="SectorRepairBehind"}', value: 1}
          - {labels: '{alertname="SectorStatusWarns"}', value: 1}
          - {labels: '{alertname="SectorCutOff"}', value: 1}
          - {labels: '{alertname="SectorNoMaster"}', value: 1}
  - name: copies stay misplaced
    interval: 1m
    input_series:
      - {series: sector_master_serving, values: 1x400}
      - {series: 'sector_extents{health="misplaced"}', values: 5x400}
    promql_expr_test:
      - {expr: 'ALERTS{alertstate="firing"}', eval_time: 5h, exp_samples: []}
      - expr: count by (alertname) (ALERTS{alertstate="firing"})
        eval_time: 370m
        exp_samples:
          - {labels: '{alertname="SectorDataMisplaced"}', value: 1}
