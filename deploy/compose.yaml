# Three containers share one GPU at 0.2, 0.5 and 0.3. See docs/reference/containers.md.
#
#   sudo install -d -m 1777 /run/gpufrac
#   export GPU=$(nvidia-smi --id=0 --query-gpu=uuid --format=csv,noheader)
#   sudo sh -c "umask 0; touch /run/gpufrac/$GPU.live"
#   docker compose up --detach
#   gpufrac status

x-tenant: &tenant
  # Any image with the gpufrac layer.
  image: gpufrac
  pull_policy: never
  # gpufrac's own load generator stands in for your program. It launches kernels once told to go.
  command: [sh, -c, '(echo \"go\"; sleep infinity) | gpufrac load']
  stop_signal: SIGKILL
  network_mode: none
  volumes:
    # Tenants meet in the host's table. They read its grants, and write their own GPU's live file.
    - /run/gpufrac:/run/gpufrac:ro
    - type: bind
      source: /run/gpufrac/${GPU:?set GPU to the UUID of the GPU}.live
      target: /run/gpufrac/${GPU}.live
  deploy:
    resources:
      reservations:
        devices:
          - { driver: nvidia, device_ids: ["${GPU}"], capabilities: [gpu] }

services:
  notebook:
    <<: *tenant
    # The host name is the tenant's name.
    hostname: notebook
    user: "1000:1000"
    environment:
      GPUFRAC_FRACTION: "0.2"
  training:
    <<: *tenant
    hostname: training
    environment:
      GPUFRAC_FRACTION: "0.5"
  serving:
    <<: *tenant
    hostname: serving
    environment:
      GPUFRAC_FRACTION: "0.3"
