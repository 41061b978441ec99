# KEDA reads the coordinators' metrics itself, so no Prometheus server is needed. The target of a pool's first
# trigger is the --concurrency of its pods.
#
# Forecasts and allocations are often too short for KEDA to see. The second trigger keeps one pod of those
# pools while any run is active, so that a decision does not wait for a pod to start.
apiVersion: keda.sh/v1alpha1
kind: ScaledObject
metadata:
  name: forecast
spec:
  scaleTargetRef: { name: forecast }
  minReplicaCount: 0
  maxReplicaCount: 4
  pollingInterval: 10
  cooldownPeriod: 120
  triggers:
    - type: metrics-api
      metadata:
        url: http://coordinator.trialfleet.svc:9090/metrics
        format: prometheus
        valueLocation: trialfleet_slots_wanted{queue="forecast"}
        targetValue: "2"
    - type: metrics-api
      metadata:
        url: http://coordinator.trialfleet.svc:9090/metrics
        format: prometheus
        valueLocation: trialfleet_runs{state="running"}
        targetValue: "1000"
---
apiVersion: keda.sh/v1alpha1
kind: ScaledObject
metadata:
  name: allocate
spec:
  scaleTargetRef: { name: allocate }
  minReplicaCount: 0
  maxReplicaCount: 2
  pollingInterval: 10
  cooldownPeriod: 120
  triggers:
    - type: metrics-api
      metadata:
        url: http://coordinator.trialfleet.svc:9090/metrics
        format: prometheus
        valueLocation: trialfleet_slots_wanted{queue="allocate"}
        targetValue: "2"
    - type: metrics-api
      metadata:
        url: http://coordinator.trialfleet.svc:9090/metrics
        format: prometheus
        valueLocation: trialfleet_runs{state="running"}
        targetValue: "1000"
---
apiVersion: keda.sh/v1alpha1
kind: ScaledObject
metadata:
  name: evaluate
spec:
  scaleTargetRef: { name: evaluate }
  minReplicaCount: 0
  maxReplicaCount: 16
  pollingInterval: 10
  cooldownPeriod: 120
  triggers:
    - type: metrics-api
      metadata:
        url: http://coordinator.trialfleet.svc:9090/metrics
        format: prometheus
        valueLocation: trialfleet_slots_wanted{queue="evaluate"}
        targetValue: "1"
