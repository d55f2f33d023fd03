global:
  scrape_interval: 15s
  evaluation_interval: 15s

rule_files: [alerts.yml]

# Gateways count jobs and workers count attempts under the same metric names, so the alerts and the
# dashboard select by these job names. Each DNS name gives every replica, in Compose and in Kubernetes.
scrape_configs:
  - job_name: fabric-gateway
    dns_sd_configs:
      - {names: [gateway-metrics], type: A, port: 8080}
  - job_name: fabric-worker
    dns_sd_configs:
      - {names: [worker-metrics], type: A, port: 9100}
