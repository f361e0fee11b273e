"""The screen of `gpuquota top`. Users' text reaches it only as `Text`, never as markup."""
