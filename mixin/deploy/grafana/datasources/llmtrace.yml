# If Grafana already has your Prometheus, skip this file and add the exemplar link to that one.
apiVersion: 1
datasources:
  - name: llmtrace Prometheus
    uid: llmtrace-prometheus
    type: prometheus
    access: proxy
    url: http://127.0.0.1:9090
    jsonData:
      timeInterval: 15s # the scrape interval
      exemplarTraceIdDestinations:
        - name: trace_id
          # Jaeger's UI. For a trace data source such as Tempo, replace this with `datasourceUid`.
          url: http://127.0.0.1:16686/trace/$${__value.raw}
