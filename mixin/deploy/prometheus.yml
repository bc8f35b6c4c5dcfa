# prometheus --config.file=prometheus.yml --enable-feature=exemplar-storage
# Without that flag, the dashboards have no links to traces.
global:
  scrape_interval: 15s # the alerts need 30s or less

rule_files:
  - alerts/rules.yml

# Alerts reach people only through an Alertmanager:
# alerting:
#   alertmanagers:
#     - static_configs:
#         - targets: ["127.0.0.1:9093"]

scrape_configs:
  # One job for each service, and one target for each host, however many workers it has.
  # To be scraped from another host or container, a service needs LLMTRACE_LISTEN=0.0.0.0:19464.
  - job_name: llmtrace
    static_configs:
      - targets: ["127.0.0.1:19464"]
