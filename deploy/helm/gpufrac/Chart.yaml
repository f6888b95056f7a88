apiVersion: v2
name: gpufrac
description: Pods ask for a fraction of an NVIDIA GPU, and the stock scheduler packs them
type: application
version: 0.1.0
appVersion: 0.1.0
kubeVersion: ">=1.34.0-0"
