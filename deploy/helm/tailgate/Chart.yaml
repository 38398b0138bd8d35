apiVersion: v2
name: tailgate
description: A drop-in gateway for LLM serving that tells you why a request was slow
type: application
version: 0.2.0
appVersion: 0.1.0
kubeVersion: ">=1.30.0-0"  # for preStop's sleep, and autoscaling on one container's CPU
