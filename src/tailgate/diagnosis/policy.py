"""Where the diagnosis draws the lines that several of its parts share.

Times in milliseconds are about people, who wait equally long for any engine. All else is a ratio,
so the method is the same for a token of 5 ms and one of 200.
"""

# How much is enough to judge.
FEWEST_REQUESTS = 30  # of one model, for a verdict
FEWEST_TO_FIT = 12
MOST_MODELS = 50

# Harm. A request that lost as much time again as it should have taken has a harm of 1.
NOTICED_MS = 50.0
LONG_SILENCE_MS = 1000.0
SHORTEST_STALL_MS = 1500.0  # that is a harm however long the answer is
FAILURE_HARM = 4.0  # so that failures are a fault from about 1% on, which is the default SLO
FAILED_ATTEMPT_HARM = FAILURE_HARM / 2
MOST_HARM = 10.0  # one absurd record must not decide a verdict
SCATTER_SIGMAS = 3.0  # an excess with no sign must lie this far outside the healthy scatter

# A cause is a fault if its harm adds up, over the whole period or in one place and time.
FAULT_HARM = 10.0
FAULT_HARM_PER_REQUEST = 0.035
INCIDENT_HARM = 25.0
INCIDENT_HARM_PER_REQUEST = 0.15
NEARLY_HARMED = 0.55  # what a request that didn't double has beyond this counts in an incident

# A slowdown is a fault however few requests it doubles.
SLOWDOWN = 1.2
SLOWDOWN_EVIDENCE = 8.0  # a log-likelihood ratio, beyond what a scan of that size finds by chance
FEWEST_SLOWED = 8
# Less will do where routing saw the same in the tokens, and then sent few requests there.
SHUNNED_EVIDENCE, FEWEST_SHUNNED = 3.0, 3

# The healthy load is what the quieter requests met.
USUAL_LOAD_QUANTILE = 0.25

# An engine starts a request within this much, beside its prompt. Any more is a wait.
LONGEST_START_MS = 2000.0
SLOWEST_PREFILL_TOKENS_PER_STEP = 20

# Signs.
FIT_ERROR = 1.3  # a prompt may take that much longer than its line
LONG_GAP_STEPS = 8  # a gap or a prompt is long from so many decoding steps
LONG_PROMPT_STEPS = 8
LONG_PROMPT_TIMES_MEDIAN = 4
FULL_KV = 0.88
MUCH_REASONING = 0.2  # of the output tokens
MORE_WORK = 1.6  # times the usual arrivals, or the other replicas'
MISSING_RECORDS = 0.1  # of the requests that a gateway counted; twice that by an engine's gauges
LOADS_MODEL_S = 1800  # a pod may be that old at its first request
WARM_AFTER_S = 120

# A place is named if it holds this much of the harm.
MOST_OF_IT = 0.75
TIMES_THE_REST = 3
SURE_SIGMAS = 3.0
