from flwr.serverapp import ServerApp

import fedsap_app

client = fedsap_app.client_app
server = ServerApp()


@server.main()
def main(grid, context):
    settings = fedsap_app.load_settings("digits", ["fedsap.ramp=cosine"])
    result = fedsap_app.FedSAP(settings, out=context.run_config["out"]).start(grid, num_rounds=3)
    print("The bank has shape", result.arrays["prototypes"].shape)
