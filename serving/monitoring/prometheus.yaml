# The scrape job for an in-cluster Prometheus, whose namespace needs the label cytoserve-caller=true.
rule_files:
  - alerts.yaml
scrape_configs:
  - job_name: cytoserve
    authorization:
      credentials_file: /etc/prometheus/secrets/cytoserve/key
    dns_sd_configs:
      - names: [cytoserve-pods.cytoserve.svc.cluster.local]
        type: A
        port: 3000
