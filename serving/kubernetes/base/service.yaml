apiVersion: v1
kind: Service
metadata:
  name: cytoserve
spec:
  selector: {app.kubernetes.io/name: cytoserve}
  ports:
    - {name: http, port: 3000, targetPort: http}
---
# A headless Service, through which Prometheus discovers each pod.
apiVersion: v1
kind: Service
metadata:
  name: cytoserve-pods
spec:
  clusterIP: None
  selector: {app.kubernetes.io/name: cytoserve}
  ports:
    - {name: http, port: 3000, targetPort: http}
