# Both claims persist across pods. The cache has a separate volume so that it cannot fill the audit volume.
apiVersion: v1
kind: PersistentVolumeClaim
metadata:
  name: cytoserve-audit
spec:
  accessModes: [ReadWriteMany]
  resources:
    requests: {storage: 20Gi}
---
apiVersion: v1
kind: PersistentVolumeClaim
metadata:
  name: cytoserve-cache
spec:
  accessModes: [ReadWriteMany]
  resources:
    requests: {storage: 5Gi}
