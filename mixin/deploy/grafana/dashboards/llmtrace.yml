apiVersion: 1
providers:
  - name: llmtrace
    folder: llmtrace
    type: file
    options:
      # Copy or mount the exported dashboards/ folder here.
      path: /var/lib/grafana/dashboards/llmtrace
