groups:
  - name: cytoserve
    rules:
      - alert: CytoserveDown
        expr: absent(up{job="cytoserve"} == 1)
        for: 2m
        labels: {severity: critical}
        annotations:
          summary: No instance of the service responds.
      - alert: CytoserveAuditFailing
        expr: sum(increase(cytoserve_requests_total{outcome="audit_failed"}[5m])) > 0
        labels: {severity: critical}
        annotations:
          summary: Requests fail because the audit record cannot be written. Check its volume.
      - alert: CytoserveErrors
        expr: |
          sum(rate(cytoserve_requests_total{outcome=~"internal_error|deadline_passed|registry_unavailable|broken_model"}[10m]))
          / sum(rate(cytoserve_requests_total[10m])) > 0.01
        for: 5m
        labels: {severity: critical}
        annotations:
          summary: More than 1% of requests fail with a server error.
      - alert: CytoserveOverloaded
        expr: sum(rate(cytoserve_requests_total{outcome="busy"}[10m])) / sum(rate(cytoserve_requests_total[10m])) > 0.05
        for: 10m
        labels: {severity: warning}
        annotations:
          summary: More than 5% of requests are rejected with 429. Add replicas.
      - alert: CytoserveRegistryDown
        expr: min(cytoserve_registry_up) == 0
        for: 5m
        labels: {severity: warning}
        annotations:
          summary: The registry is unavailable, so alias changes have no effect.
      - alert: CytoserveBrokenVersion
        expr: max(cytoserve_stale_references) > 0
        for: 2m
        labels: {severity: warning}
        annotations:
          summary: An alias refers to a version that fails to load. The service's log has the cause.
      - alert: CytoserveManyReviews
        expr: |
          sum by (model) (increase(cytoserve_reviews_total[6h]))
          / sum by (model) (increase(cytoserve_predictions_total[6h])) > 0.25
          and sum by (model) (increase(cytoserve_predictions_total[6h])) >= 20
        for: 15m
        labels: {severity: warning}
        annotations:
          summary: "Over a quarter of the cases of {{ $labels.model }} are marked for review."
      - alert: CytoserveMarkerDrift
        expr: |
          max by (model, tube, marker) (
            abs(cytoserve_marker_drift)
            and on (instance, model, version) increase(cytoserve_cells_total[6h]) > 0
          ) > 1
        for: 15m
        labels: {severity: warning}
        annotations:
          summary: "{{ $labels.marker }} has drifted from the training mean of {{ $labels.model }}. Check the instrument."
      - alert: CytoserveChallengerDisagrees
        expr: |
          sum by (model) (increase(cytoserve_shadows_total{outcome="disagreed"}[6h]))
          / sum by (model) (increase(cytoserve_shadows_total{outcome=~"agreed|disagreed"}[6h])) > 0.1
        for: 15m
        labels: {severity: info}
        annotations:
          summary: "The challenger of {{ $labels.model }} predicts a different label in over 10% of cases."
