from fedsap_app.cli.arguments import Words, settings_from


def inspect(words: Words = None) -> None:
    """Show what the data holds and who gets what, without training."""
    settings = settings_from(words)
    from fedsap_app.engines import api

    print(api.inspect(settings))
