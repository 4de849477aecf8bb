apiVersion: 1
providers:
  - {name: Paley, type: file, options: {path: /etc/grafana/provisioning/dashboards}}
