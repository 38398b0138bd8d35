CREATE TABLE public.fleet_events (
    event_id text NOT NULL,
    at timestamp with time zone NOT NULL,
    gateway text,
    kind text NOT NULL,
    pool text,
    replica text,
    reason text
);
CREATE TABLE public.records (
    record_id text NOT NULL,
    request_id text,
    upstream_request_id text,
    trace_id text,
    started_at timestamp with time zone NOT NULL,
    gateway text,
    source text,
    pool text,
    replica text,
    replica_labels jsonb,
    model text,
    operation text,
    dialect text,
    stream boolean,
    app text,
    "user" text,
    session text,
    run text,
    request_class text,
    template text,
    thinking text,
    max_tokens bigint,
    choices bigint,
    has_tools boolean,
    structured_output boolean,
    images bigint,
    prompt_bytes bigint,
    status bigint,
    finish_reason text,
    attempts bigint,
    failed_attempts jsonb,
    client_retry bigint,
    outcome text,
    error_reason text,
    error_status bigint,
    input_tokens bigint,
    cached_tokens bigint,
    cache_write_tokens bigint,
    output_tokens bigint,
    reasoning_tokens bigint,
    prefix jsonb,
    cache text,
    miss_reason text,
    changed_part text,
    changed_offset bigint,
    cost double precision,
    upload_ms double precision,
    gateway_ms double precision,
    wait_ms double precision,
    retry_ms double precision,
    connect_ms double precision,
    upstream_ttft_ms double precision,
    headers_ms double precision,
    queue_ms double precision,
    prefill_ms double precision,
    ttft_ms double precision,
    first_answer_ms double precision,
    decode_ms double precision,
    tpot_ms double precision,
    chunks bigint,
    reads bigint,
    median_gap_ms double precision,
    max_gap_ms double precision,
    gaps jsonb,
    stalls bigint,
    held_ms double precision,
    client_blocked_ms double precision,
    loop_lag_ms double precision,
    finish_ms double precision,
    total_ms double precision,
    inflight bigint,
    "limit" bigint,
    mode text,
    engine_running bigint,
    engine_waiting bigint,
    kv_usage double precision,
    gpu_usage double precision,
    replica_age_s double precision,
    signals_age_ms double precision,
    kv_usage_max double precision,
    engine_waiting_max bigint,
    replica_preemptions bigint,
    engine text,
    is_provider boolean,
    engine_hit_rate double precision,
    engine_deferred_max bigint,
    imported_from text
);
CREATE TABLE public.tailgate_retention (
    gateway text NOT NULL,
    seconds double precision NOT NULL,
    asked_at timestamp with time zone NOT NULL
);
CREATE TABLE public.tailgate_schema (
    version integer NOT NULL
);
INSERT INTO public.fleet_events VALUES ('01a2c4490a9e24ef88a12db96e31cffb', '2026-12-30 05:55:50.910054+05:45', 'gateway-0', 'joined', 'default', 'r0', NULL);
INSERT INTO public.fleet_events VALUES ('01a2c4490a9e88f7637ad8daa817d8f0', '2026-12-30 05:55:50.910118+05:45', 'gateway-0', 'joined', 'default', 'r1', NULL);
INSERT INTO public.fleet_events VALUES ('01a2c449186ae51a94564d7f293d2b02', '2026-12-30 05:55:54.442292+05:45', 'gateway-0', 'requests_deferred', 'default', 'r0', 'requests wait for a LoRA adapter (--max-loras), a KV transfer (--kv-transfer-config) or a grammar (--structured-outputs-config)');
INSERT INTO public.fleet_events VALUES ('01a2c449189c527c51b863aa4ac1660a', '2026-12-30 05:55:54.492897+05:45', 'gateway-0', 'requests_deferred', 'default', 'r1', 'requests wait for a LoRA adapter (--max-loras), a KV transfer (--kv-transfer-config) or a grammar (--structured-outputs-config)');
INSERT INTO public.fleet_events VALUES ('01a2c4491b2791d68dc9128f642ff7ad', '2026-12-30 05:55:55.143454+05:45', 'gateway-0', 'settings_rejected', NULL, NULL, 'tailgate.yaml: is empty. The settings from before stay in force');
INSERT INTO public.records VALUES ('01a2c44913b5f3325d389807f1e1b9b1', 'first', 'chatcmpl-1', '2eb8a121bdacb0fd73003eb44d7fee03', '2026-12-30 05:55:53.237283+05:45', 'gateway-0', 'gateway', 'default', 'r1', '{"node": "node-1", "zone": "zürich-a", "engine_version": "0.32.0"}', 'm', 'chat', 'chat', true, 'Zürich''s "loans"', 'a2ddb06088e55c77fc4d492b', '9861423060ff47d9f966f76c', '0012', 'batch', 't-f64ccbc4b1', 'low', 1099511627776, 1, false, false, 0, 3771, 200, 'stop', 1, '[]', 1, 'ok', NULL, NULL, 600, 16, 576, 4, 1, '[[32, "22156fc91d1f3178"], [64, "cd132e47acc0eb2d"], [96, "bb386109b32ecc8e"], [128, "60a65f53c7b6adf4"], [160, "8d731bc837f9be8c"], [192, "7c776ace2064e71d"], [224, "6716371337284edb"], [256, "434d7138409a3154"], [320, "7f3f279d1a462c6c"], [384, "a3e06e476525d0e2"], [448, "ef4f0dad32838d9c"], [512, "b85e0eb6951b6c74"], [640, "4fa69b92a8833b67"], [768, "986878db41a6e318"], [896, "5456aee8367e4dbe"], [1024, "e55e3d9c6a783289"], [1280, "920cf2859d793a8c"], [1536, "2588ff4044923067"], [1792, "f833414fd4614081"], [2048, "3147dddcbc3cac37"], [2560, "c423698fef6da27e"], [3072, "6d8c261edcaa7151"], [3142, "78a34b039a07cadc"], [3152, "f83b3de10fa6183c"]]', 'miss', 'first_seen', NULL, NULL, 0.00018072000000000002, 0.429, 33.844, 0, 0, 4.41, 11.776, 1.459, 0.25, 1.5, 50.46, 62.482, 34.937, 11.646, 4, 4, 12.022, 12.043, '[[73.353, 12.043], [50.46, 12.022], [62.482, 10.872]]', 0, 0, 0, 35.767, 0.689, 86.086, 0, 8, 'throughput', 3, 2, 0.3333333333333333, 0.87, 2.361, 953.445, 0.3333333333333333, 2, NULL, 'vllm', false, NULL, 1, NULL);
INSERT INTO public.records VALUES ('01a2c4491419752ea6e653a63ad406e8', 'everything', 'chatcmpl-1', '60f298ece34bc31c43f074f5750209a2', '2026-12-30 05:55:53.337711+05:45', 'gateway-0', 'gateway', 'default', 'r1', '{"node": "node-1", "zone": "zürich-a", "engine_version": "0.32.0"}', 'm', 'chat', 'chat', true, 'Zürich''s "loans"', 'a2ddb06088e55c77fc4d492b', '9861423060ff47d9f966f76c', '0012', 'batch', 't-f64ccbc4b1', 'low', 1099511627776, 1, false, false, 0, 3771, 200, 'stop', 1, '[]', 1, 'ok', NULL, NULL, 600, 16, 576, 4, 1, '[[32, "22156fc91d1f3178"], [64, "cd132e47acc0eb2d"], [96, "bb386109b32ecc8e"], [128, "60a65f53c7b6adf4"], [160, "8d731bc837f9be8c"], [192, "7c776ace2064e71d"], [224, "6716371337284edb"], [256, "434d7138409a3154"], [320, "7f3f279d1a462c6c"], [384, "a3e06e476525d0e2"], [448, "ef4f0dad32838d9c"], [512, "b85e0eb6951b6c74"], [640, "4fa69b92a8833b67"], [768, "986878db41a6e318"], [896, "5456aee8367e4dbe"], [1024, "f715e4590f831ae1"], [1280, "3db082d339581dbf"], [1536, "299b0eb90f92da8d"], [1792, "93401b6f339aa014"], [2048, "6aae4dec9ce7b6f6"], [2560, "0c5fb66c3ef5578f"], [3072, "9eb0d0e84366b21b"], [3142, "9b0cd596531b26f6"], [3152, "a199c63e0ed60e6e"]]', 'miss', 'prefix_changed', 'system', 960, 0.00018072000000000002, 0.497, 1.591, 0, 0, 0.007, 28.928, 6.046, 0.25, 1.5, 31.022, 46.986, 1327.839, 442.613, 4, 4, 15.963, 1300.622, '[[46.986, 1300.622], [31.022, 15.963], [1347.607, 11.254]]', 1, 0, 0, 30.614, 0.455, 1359.316, 0, 8, 'throughput', 3, 2, 0.3333333333333333, 0.87, 2.429, 1021.708, 0.3333333333333333, 2, 4, 'vllm', false, 0.0267, 1, NULL);
INSERT INTO public.records VALUES ('01a2c449196aec209096b169deca5d8b', 'retried', 'chatcmpl-1', '3493819bf432d6324d6560395c46001c', '2026-12-30 05:55:54.698172+05:45', 'gateway-0', 'gateway', 'default', 'r1', '{"node": "node-1", "zone": "zürich-a", "engine_version": "0.32.0"}', 'm', 'chat', 'chat', true, 'Zürich''s "loans"', 'a2ddb06088e55c77fc4d492b', '9861423060ff47d9f966f76c', '0012', 'batch', 't-f64ccbc4b1', 'low', 1099511627776, 1, false, false, 0, 3771, 200, 'stop', 2, '[{"ms": 0.391, "reason": "status_429", "replica": "r0"}]', 1, 'ok', NULL, NULL, 600, 16, 576, 4, 1, '[[32, "22156fc91d1f3178"], [64, "cd132e47acc0eb2d"], [96, "bb386109b32ecc8e"], [128, "60a65f53c7b6adf4"], [160, "8d731bc837f9be8c"], [192, "7c776ace2064e71d"], [224, "6716371337284edb"], [256, "434d7138409a3154"], [320, "7f3f279d1a462c6c"], [384, "a3e06e476525d0e2"], [448, "ef4f0dad32838d9c"], [512, "b85e0eb6951b6c74"], [640, "4fa69b92a8833b67"], [768, "986878db41a6e318"], [896, "5456aee8367e4dbe"], [1024, "4a6be4f9a79989e9"], [1280, "0d7aa58fbff1bc8e"], [1536, "d1882ebdfadfa5af"], [1792, "977fdb4f8aee69dc"], [2048, "1c31d9f534a7adff"], [2560, "6ade34bdea1ae29e"], [3072, "1101dd36debe5d77"], [3142, "c36864438f971622"], [3152, "7032d94419bcf876"]]', 'miss', 'prefix_changed', 'system', 960, 0.00018072000000000002, 0.221, 0.971, 0, 0.391, 0.003, 18.987, 0.183, 0.25, 1.5, 20.573, 42.268, 46.008, 15.336, 4, 4, 12.458, 21.695, '[[20.573, 21.695], [54.123, 12.458], [42.268, 11.855]]', 0, 0, 0, 4.142, 7.589, 74.17, 0, 8, 'throughput', 3, 2, 0.3333333333333333, 0.87, 3.79, 206.817, 0.3333333333333333, 2, NULL, 'vllm', false, NULL, 1, NULL);
INSERT INTO public.records VALUES ('01a2c44919ba3878ea57fc245b094215', 'limited', NULL, '6f32d5f15d364fbe73841fd8d4d15956', '2026-12-30 05:55:54.77783+05:45', 'gateway-0', 'gateway', 'default', 'r0', '{"node": "node-1", "zone": "zürich-a", "engine_version": "0.32.0"}', 'm', 'chat', 'chat', true, 'Zürich''s "loans"', 'a2ddb06088e55c77fc4d492b', '9861423060ff47d9f966f76c', '0012', 'batch', 't-f64ccbc4b1', 'low', 1099511627776, 1, false, false, 0, 3771, 429, NULL, 2, '[{"ms": 4.516, "reason": "status_429", "replica": "r1"}, {"ms": 2.801, "reason": "status_429", "replica": "r0"}]', 1, 'upstream_error', NULL, 429, NULL, NULL, NULL, NULL, NULL, '[[32, "22156fc91d1f3178"], [64, "cd132e47acc0eb2d"], [96, "bb386109b32ecc8e"], [128, "60a65f53c7b6adf4"], [160, "8d731bc837f9be8c"], [192, "7c776ace2064e71d"], [224, "6716371337284edb"], [256, "434d7138409a3154"], [320, "7f3f279d1a462c6c"], [384, "a3e06e476525d0e2"], [448, "ef4f0dad32838d9c"], [512, "b85e0eb6951b6c74"], [640, "4fa69b92a8833b67"], [768, "986878db41a6e318"], [896, "5456aee8367e4dbe"], [1024, "c97c753aff05c5e0"], [1280, "2f57c84ebbadece5"], [1536, "e3d42274d09cee13"], [1792, "3d958153b1a46f03"], [2048, "605d0fd6a9c6e0f3"], [2560, "7feb813e25e72808"], [3072, "3ee64c858c8dcdc2"], [3142, "921d6b22150fc227"], [3152, "086ca8c3252d8868"]]', 'unknown', NULL, NULL, NULL, NULL, 4.069, 23.053, 0, 4.516, 0.008, NULL, 2.717, NULL, NULL, NULL, NULL, NULL, NULL, NULL, NULL, NULL, NULL, NULL, NULL, NULL, 0, 13.309, NULL, 34.736, 0, 8, 'throughput', 3, 2, 0.3333333333333333, 0.87, 3.899, 366.964, 0.3333333333333333, 2, NULL, 'vllm', false, NULL, 1, NULL);
INSERT INTO public.records VALUES ('01a2c44919ed9ccaabdb7c2355abab56', 'cut', 'chatcmpl-1', '16d64bc70c51845c3092b22909b1bf47', '2026-12-30 05:55:54.822532+05:45', 'gateway-0', 'gateway', 'default', 'r1', '{"node": "node-1", "zone": "zürich-a", "engine_version": "0.32.0"}', 'm', 'chat', 'chat', true, 'Zürich''s "loans"', 'a2ddb06088e55c77fc4d492b', '9861423060ff47d9f966f76c', '0012', 'batch', 't-f64ccbc4b1', 'low', 1099511627776, 1, false, false, 0, 3771, 200, NULL, 1, '[]', 1, 'truncated', 'ended_early', NULL, NULL, NULL, NULL, NULL, NULL, '[[32, "22156fc91d1f3178"], [64, "cd132e47acc0eb2d"], [96, "bb386109b32ecc8e"], [128, "60a65f53c7b6adf4"], [160, "8d731bc837f9be8c"], [192, "7c776ace2064e71d"], [224, "6716371337284edb"], [256, "434d7138409a3154"], [320, "7f3f279d1a462c6c"], [384, "a3e06e476525d0e2"], [448, "ef4f0dad32838d9c"], [512, "b85e0eb6951b6c74"], [640, "4fa69b92a8833b67"], [768, "986878db41a6e318"], [896, "5456aee8367e4dbe"], [1024, "15a3817553ea993a"], [1280, "844ab591b37103bd"], [1536, "557b460bcf9891f6"], [1792, "7309111dbca92763"], [2048, "a05790100560eeed"], [2560, "722e6ed005e3ca85"], [3072, "bf9b43b4116b4c92"], [3142, "acc7f42ea618dc27"], [3152, "3a429c43cc831eff"]]', 'unknown', NULL, NULL, NULL, NULL, 0, 22.933, 0, 0, 0.009, 0.437, 0.378, NULL, NULL, 23.379, 23.379, 28.08, NULL, 2, 2, 28.08, 28.08, '[[23.379, 28.08]]', 0, 0, 0, 8.257, 0.394, 51.853, 0, 8, 'throughput', 3, 2, 0.3333333333333333, 0.87, 3.935, 352.292, 0.3333333333333333, 2, NULL, 'vllm', false, NULL, 1, NULL);
INSERT INTO public.records VALUES ('01a2c4491a85c349d841fb53591eef37', 'unstreamed', 'chatcmpl-1', 'a0da089e7cba33a3d3230bba24135e3b', '2026-12-30 05:55:54.980805+05:45', 'gateway-0', 'gateway', 'default', 'r1', '{"node": "node-1", "zone": "zürich-a", "engine_version": "0.32.0"}', 'm', 'chat', 'chat', false, 'Zürich''s "loans"', 'a2ddb06088e55c77fc4d492b', '9861423060ff47d9f966f76c', '0012', 'batch', 't-f64ccbc4b1', 'low', 1099511627776, 1, false, false, 0, 3772, 200, 'stop', 1, '[]', 1, 'ok', NULL, NULL, 10, 0, NULL, 3, NULL, '[[32, "22156fc91d1f3178"], [64, "cd132e47acc0eb2d"], [96, "bb386109b32ecc8e"], [128, "60a65f53c7b6adf4"], [160, "8d731bc837f9be8c"], [192, "7c776ace2064e71d"], [224, "6716371337284edb"], [256, "434d7138409a3154"], [320, "7f3f279d1a462c6c"], [384, "a3e06e476525d0e2"], [448, "ef4f0dad32838d9c"], [512, "b85e0eb6951b6c74"], [640, "4fa69b92a8833b67"], [768, "986878db41a6e318"], [896, "5456aee8367e4dbe"], [1024, "f06a177cda012cfe"], [1280, "6d17fa975b2ede99"], [1536, "0522b7fb0bb0fe6c"], [1792, "21520b97198ad70f"], [2048, "b81253bf69585dd8"], [2560, "537c57ea013762aa"], [3072, "4db246f631687265"], [3142, "56ff8d55c0688c4e"], [3152, "fd11856a22f62076"]]', 'miss', 'too_short', NULL, NULL, 6.300000000000001e-06, 0.401, 35.034, 0, 0, 0.011, NULL, 0.465, NULL, NULL, NULL, NULL, NULL, NULL, NULL, NULL, NULL, NULL, NULL, NULL, NULL, 0, 36.981, NULL, 36.398, 0, 8, 'throughput', 3, 2, 0.3333333333333333, 0.87, 4.072, 489.363, 0.3333333333333333, 2, NULL, 'vllm', false, NULL, 1, NULL);
INSERT INTO public.records VALUES ('01a2c4491aabfe2a191879be2701a9bc', 'refused', NULL, 'f1ba9964668a8f3433c53813f9c56081', '2026-12-30 05:55:55.018926+05:45', 'gateway-0', 'gateway', NULL, NULL, NULL, NULL, 'other', NULL, NULL, NULL, NULL, NULL, NULL, 'interactive', NULL, NULL, NULL, NULL, NULL, NULL, NULL, NULL, 404, NULL, 0, '[]', NULL, 'rejected', 'route_not_allowed', NULL, NULL, NULL, NULL, NULL, NULL, NULL, 'unknown', NULL, NULL, NULL, NULL, NULL, 0.178, NULL, NULL, NULL, NULL, NULL, NULL, NULL, NULL, NULL, NULL, NULL, NULL, NULL, NULL, NULL, NULL, NULL, NULL, 0, 0, NULL, 0.466, NULL, NULL, NULL, NULL, NULL, NULL, NULL, NULL, NULL, NULL, NULL, NULL, NULL, NULL, NULL, NULL, NULL);
INSERT INTO public.tailgate_retention VALUES ('gateway-0:0', 604800, '2026-12-30 05:55:50.86269+05:45');
INSERT INTO public.tailgate_schema VALUES (1);
INSERT INTO public.tailgate_schema VALUES (2);
ALTER TABLE ONLY public.fleet_events
    ADD CONSTRAINT fleet_events_pkey PRIMARY KEY (event_id);
ALTER TABLE ONLY public.records
    ADD CONSTRAINT records_pkey PRIMARY KEY (record_id);
ALTER TABLE ONLY public.tailgate_retention
    ADD CONSTRAINT tailgate_retention_pkey PRIMARY KEY (gateway);
ALTER TABLE ONLY public.tailgate_schema
    ADD CONSTRAINT tailgate_schema_pkey PRIMARY KEY (version);
CREATE INDEX fleet_events_by_time ON public.fleet_events USING btree (at);
CREATE INDEX long_records ON public.records USING btree (started_at, total_ms) WHERE (total_ms > (60000)::double precision);
CREATE INDEX records_by_model ON public.records USING btree (model, started_at);
CREATE INDEX records_by_request ON public.records USING btree (request_id);
CREATE INDEX records_by_time ON public.records USING btree (started_at, record_id);
CREATE INDEX records_by_trace ON public.records USING btree (trace_id);
CREATE INDEX records_by_upstream_request ON public.records USING btree (upstream_request_id);
