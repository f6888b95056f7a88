# Layouts for H100 80GB cards, in nvidia-mig-parted's format. To try one without a GPU:
#
#   gpufrac mig apply --simulate=2xH100 -f deploy/mig.yaml -c mixed
#
# See docs/reference/mig.md.
version: v1
mig-configs:
  "off":
    - devices: all
      mig-enabled: false

  sevenths:
    - devices: all
      device-filter: "0x233010DE"   # other models are left alone
      mig-enabled: true
      mig-devices:
        1g.10gb: 7

  mixed:
    - devices: all
      mig-enabled: false
    - devices: [0]                  # the last entry for a GPU holds
      mig-enabled: true
      mig-devices:
        3g.40gb: 1
        2g.20gb: 1
        1g.10gb: 2
