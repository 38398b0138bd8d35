from fastapi import FastAPI

import tailgate

relay = tailgate.create_app("tailgate.yaml")

app = FastAPI(lifespan=relay.lifespan)
app.mount("/llm", relay)  # clients use http://HOST/llm/v1 as their base URL
app.mount("/tailgate", relay.admin)  # /metrics, /readyz, /status and /requests/ID
