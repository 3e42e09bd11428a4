"""Why a step is slow: its time by cause, ranked, each with something to try."""
