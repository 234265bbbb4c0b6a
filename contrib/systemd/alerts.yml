# Example alerts for Prometheus, for targets that are scraped under the job name "sector".
groups:
  - name: sector
    rules:
      - alert: SectorDaemonDown
        expr: up{job="sector"} == 0
        for: 5m
        labels: {severity: warning}
        annotations:
          summary: "{{ $labels.instance }} does not answer: see `systemctl status` there"
      - alert: SectorNoMaster
        expr: absent(sector_master_serving == 1)
        for: 2m
        labels: {severity: critical}
        annotations:
          summary: No master is serving, so no file can be opened
      - alert: SectorDataLost
        expr: sector_extents{health="lost"} > 0
        for: 2m
        labels: {severity: critical}
        annotations:
          summary: Some data has no live copy. `.cluster/lost` lists the files; bring their slaves back
      - alert: SectorRepairBehind
        expr: sector_extents{health="under-replicated"} > 0
        for: 1h
        labels: {severity: warning}
        annotations:
          summary: Data has lacked copies for over an hour. See `sector status`
      - alert: SectorDataMisplaced
        expr: sector_extents{health="misplaced"} > 0
        for: 6h
        labels: {severity: warning}
        annotations:
          summary: Copies have not been spread as they should be for 6 hours. See `sector status`
      - alert: SectorStatusWarns
        expr: sector_warnings > 0
        for: 15m
        labels: {severity: warning}
        annotations:
          summary: The cluster needs an admin. `sector status` says why
      - alert: SectorSlaveDown
        expr: sector_slave_connected == 0
        for: 5m
        labels: {severity: warning}
        annotations:
          summary: "The master does not hear {{ $labels.slave }} at {{ $labels.location }}"
      - alert: SectorDiskFailing
        expr: sector_disk_failing == 1 or increase(sector_damaged_copies_total[1d]) > 0
        labels: {severity: warning}
        annotations:
          summary: "The disk of {{ $labels.instance }} fails or damages data: `sector drain` it"
      - alert: SectorSpaceLow
        expr: (sector_free_bytes + sector_trash_bytes) / sector_capacity_bytes < 0.1
        for: 15m
        labels: {severity: warning}
        annotations:
          summary: Under a tenth of the space is free or in the trash. Add a slave, or delete files
      - alert: SectorBackupStalled
        # The difference is the last commit that the backup holds.
        expr: >-
          sector_backup_lag_commits > 0 and
          changes((sector_metadata_commits_total - sector_backup_lag_commits)[10m:1m]) == 0
        for: 10m
        labels: {severity: critical}
        annotations:
          summary: The metadata's backup on the slaves has stopped. See the master's log
      - alert: SectorCertificateEnding
        expr: sector_member_expiry_timestamp_seconds - time() < 14 * 86400
        labels: {severity: warning}
        annotations:
          summary: "The {{ $labels.role }} {{ $labels.name }} has not renewed its certificate"
      - alert: SectorCutOff
        # One that has never been connected lacks the metric.
        expr: >-
          up{job="sector"} == 1 unless on (instance)
          (sector_master_connected == 1 or sector_master_serving or sector_accounts)
        for: 5m
        labels: {severity: warning}
        annotations:
          summary: "{{ $labels.instance }} cannot reach a master"
      - alert: SectorRequestsFailing
        expr: sum by (instance) (rate(sector_request_errors_total{error="EIO"}[5m])) > 0
        for: 10m
        labels: {severity: warning}
        annotations:
          summary: "Requests to {{ $labels.instance }} keep failing with EIO. See its log"
      - alert: SphereHostRefusesJobs
        expr: sector_spe_usable == 0
        labels: {severity: warning}
        annotations:
          summary: "{{ $labels.instance }} cannot confine jobs, so it runs none. Its log says why"
      - alert: SphereNoHosts
        expr: sector_scheduler_hosts == 0
        for: 5m
        labels: {severity: warning}
        annotations:
          summary: sphered reaches no SPE host, so jobs cannot run
