apiVersion: autoscaling/v2
kind: HorizontalPodAutoscaler
metadata:
  name: cytoserve
spec:
  scaleTargetRef: {apiVersion: apps/v1, kind: Deployment, name: cytoserve}
  minReplicas: 2
  maxReplicas: 10
  metrics:
    - type: Resource
      resource:
        name: cpu
        # Small requests can saturate a pod while using slightly more than one of its two cores.
        target: {type: Utilization, averageUtilization: 45}
---
apiVersion: policy/v1
kind: PodDisruptionBudget
metadata:
  name: cytoserve
spec:
  maxUnavailable: 1
  unhealthyPodEvictionPolicy: AlwaysAllow
  selector:
    matchLabels: {app.kubernetes.io/name: cytoserve}
