# Paley as a Ray Serve application whose engines scale with the load. On a running cluster:
#   serve run docker/ray-serve.yaml
http_options: {host: 127.0.0.1, port: 8000, keep_alive_timeout_s: 120}

applications:
  - name: paley
    import_path: paley_server.replicas.application:build
    args:
      # What would follow `paley serve`. Leave --replicas out: the count is Serve's to choose.
      serve: HuggingFaceTB/SmolLM2-135M-Instruct --threads 1
    deployments:
      - name: Engine
        autoscaling_config:
          min_replicas: 1
          max_replicas: 4
          # The open requests that one replica should have: a batch at which its latency is still good.
          target_ongoing_requests: 16
          upscale_delay_s: 10
          downscale_delay_s: 300
