# Upload the folders under models/, then put their address in each storageUri.
# The requirement picks a Seldon Server that can import chat_runtime.py: see docs/servers.md.
apiVersion: mlops.seldon.io/v1alpha1
kind: Model
metadata:
  name: chat-default
spec:
  storageUri: s3://YOUR-BUCKET/models/chat-default
  requirements:
    - chat-runtime
---
apiVersion: mlops.seldon.io/v1alpha1
kind: Model
metadata:
  name: chat-named
spec:
  storageUri: s3://YOUR-BUCKET/models/chat-named
  requirements:
    - chat-runtime
---
apiVersion: mlops.seldon.io/v1alpha1
kind: Model
metadata:
  name: chat-custom
spec:
  storageUri: s3://YOUR-BUCKET/models/chat-custom
  requirements:
    - chat-runtime
