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
CREATE TABLE public.tailgate_digests (
    hour timestamp with time zone NOT NULL,
    digest bytea NOT NULL
);
CREATE TABLE public.tailgate_incidents (
    incident_id text NOT NULL,
    cause text NOT NULL,
    model text,
    replica text,
    app text,
    began timestamp with time zone NOT NULL,
    ended timestamp with time zone,
    opened_at timestamp with time zone NOT NULL,
    closed_at timestamp with time zone,
    summary text NOT NULL,
    fix text NOT NULL,
    requests bigint NOT NULL,
    lost_s double precision NOT NULL,
    details jsonb NOT NULL
);
CREATE TABLE public.tailgate_leases (
    job text NOT NULL,
    holder text NOT NULL,
    held_until timestamp with time zone NOT NULL
);
CREATE TABLE public.tailgate_progress (
    job text NOT NULL,
    done_until timestamp with time zone NOT NULL,
    saved_at timestamp with time zone NOT NULL
);
CREATE TABLE public.tailgate_retention (
    gateway text NOT NULL,
    seconds double precision NOT NULL,
    asked_at timestamp with time zone NOT NULL
);
CREATE TABLE public.tailgate_schema (
    version integer NOT NULL,
    steps integer
);
INSERT INTO public.fleet_events VALUES ('01a2c4c3b3f1b4fa07617608bcf615d9', '2026-12-30 08:09:49.649501+05:45', 'gateway-0', 'joined', 'default', 'r1', NULL);
INSERT INTO public.fleet_events VALUES ('01a2c4c3b3f1e5f76579afd5c3cb09fa', '2026-12-30 08:09:49.649413+05:45', 'gateway-0', 'joined', 'default', 'r0', NULL);
INSERT INTO public.fleet_events VALUES ('01a2c4c3ba24acb9b8bc88878091337a', '2026-12-30 08:09:51.236891+05:45', 'gateway-0', 'settings_rejected', NULL, NULL, 'tailgate.yaml: is empty. The settings from before stay in force');
INSERT INTO public.records VALUES ('01a2c4c3b476ef07986e98a79aacb08b', 'first', 'chatcmpl-1', 'f50bd9adad4683684b1e093f2acf97eb', '2026-12-30 08:09:49.782133+05:45', 'gateway-0', 'gateway', 'default', 'r0', '{"node": "node-1", "zone": "zürich-a", "engine_version": "0.32.0"}', 'm', 'chat', 'chat', true, 'Zürich''s "loans"', '081c7ed8ecc085cb11cc47c6', '492225e0bd2fcd78293a584b', '0012', 'batch', 't-4cf5200c3f', 'low', 1099511627776, 1, false, false, 0, 3771, 200, 'stop', 1, '[]', 1, 'ok', NULL, NULL, 600, 16, 576, 4, 1, '[[32, "ce7fe7c8a4df3c18"], [64, "fc94bd45ca80615c"], [96, "118527d17708c893"], [128, "5e32257aeb6a4027"], [160, "e2e3ccef59910fca"], [192, "8481d8ca3e3f4821"], [224, "abbd3d04a955383b"], [256, "a631028b7b52cf6f"], [320, "85d8adebb2bb6c2c"], [384, "0080284dc559fe1a"], [448, "efaa041ddc00c54e"], [512, "5787678f75d4ff2c"], [640, "dc4b5723e7adb86c"], [768, "f44a6f10c04a3622"], [896, "c05cc29176f339ab"], [1024, "e44eb4b8bec832d0"], [1280, "c130504dee2909b9"], [1536, "8ccca3e4d89d6e88"], [1792, "7eae01ec208ab75b"], [2048, "308953b422639831"], [2560, "27794acc830b2cee"], [3072, "f7d17204c7132296"], [3142, "7e18a62809ec286f"], [3152, "c086f746679c6c7c"]]', 'miss', 'first_seen', NULL, NULL, 0.00018072000000000002, 0.286, 2.274, 0, 0, 0.304, 10.593, 0.289, 0.25, 1.5, 13.457, 24.74, 32.785, 10.928, 4, 4, 10.779, 11.283, '[[13.457, 11.283], [35.463, 10.779], [24.74, 10.723]]', 0, 0, 0, 0.418, 0.533, 46.775, 0, 8, 'throughput', 3, 2, 0.3333333333333333, 0.87, 0.134, 63.881, 0.3333333333333333, 2, NULL, 'vllm', false, NULL, 1, NULL);
INSERT INTO public.records VALUES ('01a2c4c3b4a618e5437f8200a8ff7d59', 'everything', 'chatcmpl-1', '148a95584295f9eadafd8be2f5bb5df2', '2026-12-30 08:09:49.830514+05:45', 'gateway-0', 'gateway', 'default', 'r1', '{"node": "node-1", "zone": "zürich-a", "engine_version": "0.32.0"}', 'm', 'chat', 'chat', true, 'Zürich''s "loans"', '081c7ed8ecc085cb11cc47c6', '492225e0bd2fcd78293a584b', '0012', 'batch', 't-4cf5200c3f', 'low', 1099511627776, 1, false, false, 0, 3771, 200, 'stop', 1, '[]', 1, 'ok', NULL, NULL, 600, 16, 576, 4, 1, '[[32, "ce7fe7c8a4df3c18"], [64, "fc94bd45ca80615c"], [96, "118527d17708c893"], [128, "5e32257aeb6a4027"], [160, "e2e3ccef59910fca"], [192, "8481d8ca3e3f4821"], [224, "abbd3d04a955383b"], [256, "a631028b7b52cf6f"], [320, "85d8adebb2bb6c2c"], [384, "0080284dc559fe1a"], [448, "efaa041ddc00c54e"], [512, "5787678f75d4ff2c"], [640, "dc4b5723e7adb86c"], [768, "f44a6f10c04a3622"], [896, "c05cc29176f339ab"], [1024, "279195900526220d"], [1280, "4264a40bfe27b0b9"], [1536, "87af44c74819069b"], [1792, "bc64323a9865d216"], [2048, "029012c8ac60787c"], [2560, "92d6d8666e18bf8f"], [3072, "f8c4ac3569a4f402"], [3142, "ecf986bdde717f7f"], [3152, "8518e87ea3294f77"]]', 'miss', 'prefix_changed', 'system', 960, 0.00018072000000000002, 0.325, 1.014, 0, 0, 0.404, 10.674, 0.281, 0.25, 1.5, 12.417, 23.373, 1322.223, 440.741, 4, 4, 10.956, 1300.706, '[[23.373, 1300.706], [12.417, 10.956], [1324.079, 10.561]]', 1, 0, 0, 0.986, 0.472, 1335.112, 0, 8, 'throughput', 3, 2, 0.3333333333333333, 0.87, 0.182, 111.917, 0.3333333333333333, 2, 1, 'vllm', false, 0.0267, 1, NULL);
INSERT INTO public.records VALUES ('01a2c4c3b9dfe51ef338a80282bcba33', 'retried', 'chatcmpl-1', 'c510fa995cb5bf4e1ca20cefd2e8f98a', '2026-12-30 08:09:51.167199+05:45', 'gateway-0', 'gateway', 'default', 'r1', '{"node": "node-1", "zone": "zürich-a", "engine_version": "0.32.0"}', 'm', 'chat', 'chat', true, 'Zürich''s "loans"', '081c7ed8ecc085cb11cc47c6', '492225e0bd2fcd78293a584b', '0012', 'batch', 't-4cf5200c3f', 'low', 1099511627776, 1, false, false, 0, 3771, 200, 'stop', 2, '[{"ms": 0.211, "reason": "status_429", "replica": "r0"}]', 1, 'ok', NULL, NULL, 600, 16, 576, 4, 1, '[[32, "ce7fe7c8a4df3c18"], [64, "fc94bd45ca80615c"], [96, "118527d17708c893"], [128, "5e32257aeb6a4027"], [160, "e2e3ccef59910fca"], [192, "8481d8ca3e3f4821"], [224, "abbd3d04a955383b"], [256, "a631028b7b52cf6f"], [320, "85d8adebb2bb6c2c"], [384, "0080284dc559fe1a"], [448, "efaa041ddc00c54e"], [512, "5787678f75d4ff2c"], [640, "dc4b5723e7adb86c"], [768, "f44a6f10c04a3622"], [896, "c05cc29176f339ab"], [1024, "12485a46ab165e13"], [1280, "f53bce37d28b15f0"], [1536, "ff98e34bed47e12b"], [1792, "3d8bbab5f15b44c0"], [2048, "cd68d36b159a6826"], [2560, "8d01784af5c3a08c"], [3072, "28b1d0b461fb05df"], [3142, "bea096669d8e6684"], [3152, "dc1ea9334bc34a6c"]]', 'miss', 'prefix_changed', 'system', 960, 0.00018072000000000002, 0.358, 1.332, 0, 0.211, 0.003, 10.633, 0.202, 0.25, 1.5, 12.536, 23.819, 32.549, 10.85, 4, 4, 10.684, 11.283, '[[12.536, 11.283], [23.819, 10.684], [34.504, 10.581]]', 0, 0, 0, 0.072, 0.4, 45.485, 0, 8, 'throughput', 3, 2, 0.3333333333333333, 0.87, 1.52, 446.246, 0.3333333333333333, 2, NULL, 'vllm', false, NULL, 1, NULL);
INSERT INTO public.records VALUES ('01a2c4c3ba0ecee95ccf36d794f47e95', 'limited', NULL, 'a6c625f00df566ced1d6b75d200ff6b3', '2026-12-30 08:09:51.213914+05:45', 'gateway-0', 'gateway', 'default', 'r0', '{"node": "node-1", "zone": "zürich-a", "engine_version": "0.32.0"}', 'm', 'chat', 'chat', true, 'Zürich''s "loans"', '081c7ed8ecc085cb11cc47c6', '492225e0bd2fcd78293a584b', '0012', 'batch', 't-4cf5200c3f', 'low', 1099511627776, 1, false, false, 0, 3771, 429, NULL, 2, '[{"ms": 0.197, "reason": "status_429", "replica": "r1"}, {"ms": 0.132, "reason": "status_429", "replica": "r0"}]', 1, 'upstream_error', NULL, 429, NULL, NULL, NULL, NULL, NULL, '[[32, "ce7fe7c8a4df3c18"], [64, "fc94bd45ca80615c"], [96, "118527d17708c893"], [128, "5e32257aeb6a4027"], [160, "e2e3ccef59910fca"], [192, "8481d8ca3e3f4821"], [224, "abbd3d04a955383b"], [256, "a631028b7b52cf6f"], [320, "85d8adebb2bb6c2c"], [384, "0080284dc559fe1a"], [448, "efaa041ddc00c54e"], [512, "5787678f75d4ff2c"], [640, "dc4b5723e7adb86c"], [768, "f44a6f10c04a3622"], [896, "c05cc29176f339ab"], [1024, "815c448f87731b58"], [1280, "138eea2d30d7243d"], [1536, "340fc45fa66312ce"], [1792, "7f430e418a9337d2"], [2048, "21b833eb42d795d6"], [2560, "af0d162a4b360938"], [3072, "4750aaef31daa800"], [3142, "267f265f32e2b075"], [3152, "afc15e634e2f06e9"]]', 'unknown', NULL, NULL, NULL, NULL, 0.24, 1.022, 0, 0.197, 0.003, NULL, 0.102, NULL, NULL, NULL, NULL, NULL, NULL, NULL, NULL, NULL, NULL, NULL, NULL, NULL, 0, 0.488, NULL, 1.771, 0, 8, 'throughput', 3, 2, 0.3333333333333333, 0.87, 1.566, 449.488, 0.3333333333333333, 2, NULL, 'vllm', false, NULL, 1, NULL);
INSERT INTO public.records VALUES ('01a2c4c3ba108a19d16d04674d8a2018', 'cut', 'chatcmpl-1', '61346dc86f60adf0651b0141c500ae4a', '2026-12-30 08:09:51.216691+05:45', 'gateway-0', 'gateway', 'default', 'r0', '{"node": "node-1", "zone": "zürich-a", "engine_version": "0.32.0"}', 'm', 'chat', 'chat', true, 'Zürich''s "loans"', '081c7ed8ecc085cb11cc47c6', '492225e0bd2fcd78293a584b', '0012', 'batch', 't-4cf5200c3f', 'low', 1099511627776, 1, false, false, 0, 3771, 200, NULL, 1, '[]', 1, 'truncated', 'ended_early', NULL, NULL, NULL, NULL, NULL, NULL, '[[32, "ce7fe7c8a4df3c18"], [64, "fc94bd45ca80615c"], [96, "118527d17708c893"], [128, "5e32257aeb6a4027"], [160, "e2e3ccef59910fca"], [192, "8481d8ca3e3f4821"], [224, "abbd3d04a955383b"], [256, "a631028b7b52cf6f"], [320, "85d8adebb2bb6c2c"], [384, "0080284dc559fe1a"], [448, "efaa041ddc00c54e"], [512, "5787678f75d4ff2c"], [640, "dc4b5723e7adb86c"], [768, "f44a6f10c04a3622"], [896, "c05cc29176f339ab"], [1024, "8d07fcf8e5fcbfe5"], [1280, "c3b154ea1bcdaef9"], [1536, "390e1fda095ec504"], [1792, "8763d15196300584"], [2048, "1b99fb9b0e6cac62"], [2560, "7b0fc64a3ef9268c"], [3072, "87a9208b991446d1"], [3142, "a16f8cfcd05da307"], [3152, "d621352685e40276"]]', 'unknown', NULL, NULL, NULL, NULL, 0.274, 0.583, 0, 0, 0.004, 0.168, 0.145, NULL, NULL, 1.029, 1.029, 10.505, NULL, 2, 2, 10.505, 10.505, '[[1.029, 10.505]]', 0, 0, 0, 0, 0.241, 11.775, 0, 8, 'throughput', 3, 2, 0.3333333333333333, 0.87, 1.568, 451.643, 0.3333333333333333, 2, NULL, 'vllm', false, NULL, 1, NULL);
INSERT INTO public.records VALUES ('01a2c4c3ba1e8ee84855c4ee156470cb', 'unstreamed', 'chatcmpl-1', '52f2f7a277d1ae9b7d73b01f0db71c3c', '2026-12-30 08:09:51.230366+05:45', 'gateway-0', 'gateway', 'default', 'r0', '{"node": "node-1", "zone": "zürich-a", "engine_version": "0.32.0"}', 'm', 'chat', 'chat', false, 'Zürich''s "loans"', '081c7ed8ecc085cb11cc47c6', '492225e0bd2fcd78293a584b', '0012', 'batch', 't-4cf5200c3f', 'low', 1099511627776, 1, false, false, 0, 3772, 200, 'stop', 1, '[]', 1, 'ok', NULL, NULL, 10, 0, NULL, 3, NULL, '[[32, "ce7fe7c8a4df3c18"], [64, "fc94bd45ca80615c"], [96, "118527d17708c893"], [128, "5e32257aeb6a4027"], [160, "e2e3ccef59910fca"], [192, "8481d8ca3e3f4821"], [224, "abbd3d04a955383b"], [256, "a631028b7b52cf6f"], [320, "85d8adebb2bb6c2c"], [384, "0080284dc559fe1a"], [448, "efaa041ddc00c54e"], [512, "5787678f75d4ff2c"], [640, "dc4b5723e7adb86c"], [768, "f44a6f10c04a3622"], [896, "c05cc29176f339ab"], [1024, "d8d42cb8fa731b9f"], [1280, "6cbebe1c15930ee7"], [1536, "cfe309badffb20aa"], [1792, "4f1f48ff92fb9a53"], [2048, "79181fe9f70e814b"], [2560, "45b2861ce1370c8b"], [3072, "be31d585d880a759"], [3142, "ba76129606624185"], [3152, "431e76f3736eb2a6"]]', 'miss', 'too_short', NULL, NULL, 6.300000000000001e-06, 0.187, 3.142, 0, 0, 0.005, NULL, 0.219, NULL, NULL, NULL, NULL, NULL, NULL, NULL, NULL, NULL, NULL, NULL, NULL, NULL, 0, 0, NULL, 3.839, 0, 8, 'throughput', 3, 2, 0.3333333333333333, 0.87, 1.584, 467.694, 0.3333333333333333, 2, NULL, 'vllm', false, NULL, 1, NULL);
INSERT INTO public.records VALUES ('01a2c4c3ba233292eabc3e4af0e5d066', 'refused', NULL, 'f6f927cf7ceb19614d80c51b49211828', '2026-12-30 08:09:51.235144+05:45', 'gateway-0', 'gateway', NULL, NULL, NULL, NULL, 'other', NULL, NULL, NULL, NULL, NULL, NULL, 'interactive', NULL, NULL, NULL, NULL, NULL, NULL, NULL, NULL, 404, NULL, 0, '[]', NULL, 'rejected', 'route_not_allowed', NULL, NULL, NULL, NULL, NULL, NULL, NULL, 'unknown', NULL, NULL, NULL, NULL, NULL, 0.103, NULL, NULL, NULL, NULL, NULL, NULL, NULL, NULL, NULL, NULL, NULL, NULL, NULL, NULL, NULL, NULL, NULL, NULL, 0, 0, NULL, 0.276, NULL, NULL, NULL, NULL, NULL, NULL, NULL, NULL, NULL, NULL, NULL, NULL, NULL, NULL, NULL, NULL, NULL);
INSERT INTO public.tailgate_retention VALUES ('gateway-0:0', 604800, '2026-12-30 08:09:49.692873+05:45');
INSERT INTO public.tailgate_schema VALUES (1, 2);
ALTER TABLE ONLY public.fleet_events
    ADD CONSTRAINT fleet_events_pkey PRIMARY KEY (event_id);
ALTER TABLE ONLY public.records
    ADD CONSTRAINT records_pkey PRIMARY KEY (record_id);
ALTER TABLE ONLY public.tailgate_digests
    ADD CONSTRAINT tailgate_digests_pkey PRIMARY KEY (hour);
ALTER TABLE ONLY public.tailgate_incidents
    ADD CONSTRAINT tailgate_incidents_pkey PRIMARY KEY (incident_id);
ALTER TABLE ONLY public.tailgate_leases
    ADD CONSTRAINT tailgate_leases_pkey PRIMARY KEY (job);
ALTER TABLE ONLY public.tailgate_progress
    ADD CONSTRAINT tailgate_progress_pkey PRIMARY KEY (job);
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
CREATE INDEX records_by_user ON public.records USING btree ("user", started_at) WHERE ("user" IS NOT NULL);
