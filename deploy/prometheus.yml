# Scrapes the daemon on this machine. See docs/reference/monitoring.md.
scrape_configs:
  - job_name: gpufrac
    scrape_interval: 15s
    static_configs:
      - targets: ["127.0.0.1:9747"]
