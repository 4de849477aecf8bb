global:
  scrape_interval: 5s

scrape_configs:
  - job_name: paley
    static_configs:
      # A service whose profile is off shows as down.
      - targets: [paley:8000, paley-gpu:8000, paley-retrieval:8000, ray-head:8000]
