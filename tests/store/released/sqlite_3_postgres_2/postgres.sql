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
INSERT INTO public.fleet_events VALUES ('01a2c40c7c10cb23a41a5a93ecbdaaae', '2026-12-30 04:49:42.25674+05:45', 'gateway-0', 'joined', 'default', 'r1', NULL);
INSERT INTO public.fleet_events VALUES ('01a2c40c7c10ee2cbd0312afe6acb511', '2026-12-30 04:49:42.256569+05:45', 'gateway-0', 'joined', 'default', 'r0', NULL);
INSERT INTO public.fleet_events VALUES ('01a2c40c83045cdcbb603363e61a0c0c', '2026-12-30 04:49:44.036646+05:45', 'gateway-0', 'settings_rejected', NULL, NULL, 'tailgate.yaml: is empty. The settings from before stay in force');
INSERT INTO public.records VALUES ('01a2c40c7d17f407d7129da753e15b1e', 'first', 'chatcmpl-1', 'b28aab05d703bb8de27f807e1015b0b1', '2026-12-30 04:49:42.519368+05:45', 'gateway-0', 'gateway', 'default', 'r0', '{"node": "node-1", "zone": "zürich-a", "engine_version": "0.32.0"}', 'm', 'chat', 'chat', true, 'Zürich''s "loans"', 'a529d592c2ec40731ca4189a', 'e3e2700830ffa0e2146f39f4', '0012', 'batch', 't-66803da698', 'low', 1099511627776, 1, false, false, 0, 3771, 200, 'stop', 1, '[]', 1, 'ok', NULL, NULL, 600, 16, 576, 4, 1, '[[32, "a2a54c5603533290"], [64, "87099bf76b1f67f8"], [96, "41462bdf48f06f4f"], [128, "557a32fd8caf8421"], [160, "3e2024c6d2aedc6f"], [192, "b8e123cef1ffc511"], [224, "adfa13f1ff390599"], [256, "99d1fb4993439477"], [320, "baedc1415278366c"], [384, "3e0626c050064a05"], [448, "30903659b1d89977"], [512, "4a73e73c20ba7398"], [640, "f4062fdc8ecb62cb"], [768, "f7192c95cbe949b7"], [896, "c7fd8f6afefe5089"], [1024, "56fddf5025a05580"], [1280, "2dbf5b8ba30b3501"], [1536, "b5feaa3e19880347"], [1792, "73a801c810fb51e3"], [2048, "3ee3995d65a4a3bd"], [2560, "f5e6e42dd420e178"], [3072, "46a1e463e11fd414"], [3142, "c3a07d0d25d74263"], [3152, "14a39fd70f32b425"]]', 'miss', 'first_seen', NULL, NULL, 0.00018072000000000002, 0.338, 4.493, 0, 0, 0.691, 10.903, 0.498, 0.25, 1.5, 16.426, 29.082, 34.343, 11.448, 4, 4, 10.868, 12.656, '[[16.426, 12.656], [39.9, 10.868], [29.082, 10.819]]', 0, 0, 0, 3.876, 0.588, 51.357, 0, 8, 'throughput', 3, 2, 0.3333333333333333, 0.87, 0.275, 19.515, 0.3333333333333333, 2, NULL, 'vllm', false, 0.25, NULL);
INSERT INTO public.records VALUES ('01a2c40c7d4ef58e8372eb006b7aaed2', 'everything', 'chatcmpl-1', 'e4a44a566d3127c0b60bd5718df4bb91', '2026-12-30 04:49:42.574919+05:45', 'gateway-0', 'gateway', 'default', 'r0', '{"node": "node-1", "zone": "zürich-a", "engine_version": "0.32.0"}', 'm', 'chat', 'chat', true, 'Zürich''s "loans"', 'a529d592c2ec40731ca4189a', 'e3e2700830ffa0e2146f39f4', '0012', 'batch', 't-66803da698', 'low', 1099511627776, 1, false, false, 0, 3771, 200, 'stop', 1, '[]', 1, 'ok', NULL, NULL, 600, 16, 576, 4, 1, '[[32, "a2a54c5603533290"], [64, "87099bf76b1f67f8"], [96, "41462bdf48f06f4f"], [128, "557a32fd8caf8421"], [160, "3e2024c6d2aedc6f"], [192, "b8e123cef1ffc511"], [224, "adfa13f1ff390599"], [256, "99d1fb4993439477"], [320, "baedc1415278366c"], [384, "3e0626c050064a05"], [448, "30903659b1d89977"], [512, "4a73e73c20ba7398"], [640, "f4062fdc8ecb62cb"], [768, "f7192c95cbe949b7"], [896, "c7fd8f6afefe5089"], [1024, "f7566a55ae7f3af7"], [1280, "6a84ff94b5af925f"], [1536, "2877bef9444bbc08"], [1792, "45981ee3eaac2d7a"], [2048, "67ff24eadd8d7e04"], [2560, "15cd4efb4d99dd66"], [3072, "f320cc40bff4e958"], [3142, "ae4b47befee74600"], [3152, "94bf61592ceb7db3"]]', 'miss', 'prefix_changed', 'system', 960, 0.00018072000000000002, 0.427, 5.286, 0, 0, 0.015, 11.08, 0.526, 0.25, 1.5, 16.807, 29.43, 1327.499, 442.5, 4, 4, 12.623, 1304.081, '[[29.43, 1304.081], [16.807, 12.623], [1333.511, 10.795]]', 1, 0, 0, 7.784, 0.569, 1344.875, 0, 8, 'throughput', 3, 2, 0.3333333333333333, 0.87, 0.327, 71.691, 0.3333333333333333, 2, 3, 'vllm', false, 0.25, NULL);
INSERT INTO public.records VALUES ('01a2c40c8291b07304dc94de9371ddaa', 'retried', 'chatcmpl-1', '21dff2e952d0e4a05732e020b458a34e', '2026-12-30 04:49:43.921751+05:45', 'gateway-0', 'gateway', 'default', 'r0', '{"node": "node-1", "zone": "zürich-a", "engine_version": "0.32.0"}', 'm', 'chat', 'chat', true, 'Zürich''s "loans"', 'a529d592c2ec40731ca4189a', 'e3e2700830ffa0e2146f39f4', '0012', 'batch', 't-66803da698', 'low', 1099511627776, 1, false, false, 0, 3771, 200, 'stop', 2, '[{"ms": 0.862, "reason": "status_429", "replica": "r1"}]', 1, 'ok', NULL, NULL, 600, 16, 576, 4, 1, '[[32, "a2a54c5603533290"], [64, "87099bf76b1f67f8"], [96, "41462bdf48f06f4f"], [128, "557a32fd8caf8421"], [160, "3e2024c6d2aedc6f"], [192, "b8e123cef1ffc511"], [224, "adfa13f1ff390599"], [256, "99d1fb4993439477"], [320, "baedc1415278366c"], [384, "3e0626c050064a05"], [448, "30903659b1d89977"], [512, "4a73e73c20ba7398"], [640, "f4062fdc8ecb62cb"], [768, "f7192c95cbe949b7"], [896, "c7fd8f6afefe5089"], [1024, "417176c8e3d3d979"], [1280, "2c7228f8ea81a63e"], [1536, "8c4d5926c5e5485c"], [1792, "5dee0ddbe75fe542"], [2048, "a50fc71bd75e2657"], [2560, "f9caac18d6071421"], [3072, "27832aaca6c6d8e6"], [3142, "7a3e17ee38351c50"], [3152, "7dc63dc820537735"]]', 'miss', 'prefix_changed', 'system', 960, 0.00018072000000000002, 0.372, 5.64, 0, 0.862, 0.009, 10.914, 0.521, 0.25, 1.5, 17.798, 29.023, 31.644, 10.548, 4, 4, 10.391, 11.225, '[[17.798, 11.225], [39.05, 10.391], [29.023, 10.028]]', 0, 0, 0, 0.547, 0.583, 50.025, 0, 8, 'throughput', 3, 2, 0.3333333333333333, 0.87, 1.675, 363.694, 0.3333333333333333, 2, NULL, 'vllm', false, 0.25, NULL);
INSERT INTO public.records VALUES ('01a2c40c82cc7512a5a1b14ef299a092', 'limited', NULL, '58cb441458c202a971cdfb4417c99d29', '2026-12-30 04:49:43.980738+05:45', 'gateway-0', 'gateway', 'default', 'r1', '{"node": "node-1", "zone": "zürich-a", "engine_version": "0.32.0"}', 'm', 'chat', 'chat', true, 'Zürich''s "loans"', 'a529d592c2ec40731ca4189a', 'e3e2700830ffa0e2146f39f4', '0012', 'batch', 't-66803da698', 'low', 1099511627776, 1, false, false, 0, 3771, 429, NULL, 2, '[{"ms": 0.327, "reason": "status_429", "replica": "r0"}, {"ms": 0.278, "reason": "status_429", "replica": "r1"}]', 1, 'upstream_error', NULL, 429, NULL, NULL, NULL, NULL, NULL, '[[32, "a2a54c5603533290"], [64, "87099bf76b1f67f8"], [96, "41462bdf48f06f4f"], [128, "557a32fd8caf8421"], [160, "3e2024c6d2aedc6f"], [192, "b8e123cef1ffc511"], [224, "adfa13f1ff390599"], [256, "99d1fb4993439477"], [320, "baedc1415278366c"], [384, "3e0626c050064a05"], [448, "30903659b1d89977"], [512, "4a73e73c20ba7398"], [640, "f4062fdc8ecb62cb"], [768, "f7192c95cbe949b7"], [896, "c7fd8f6afefe5089"], [1024, "0de35b209345008f"], [1280, "e2f17da8ffb17546"], [1536, "66a6d392c9f4abd1"], [1792, "db7085a44afeec5d"], [2048, "3bc2f7afa0a6f06d"], [2560, "8a73d623eb78785d"], [3072, "00292c43a9938768"], [3142, "d8c4be55e09f9445"], [3152, "cd4c73fbbbbf0654"]]', 'unknown', NULL, NULL, NULL, NULL, 0.548, 1.859, 0, 0.327, 0.013, NULL, 0.217, NULL, NULL, NULL, NULL, NULL, NULL, NULL, NULL, NULL, NULL, NULL, NULL, NULL, 0, 0, NULL, 3.319, 0, 8, 'throughput', 3, 2, 0.3333333333333333, 0.87, 1.734, 428.326, 0.3333333333333333, 2, NULL, 'vllm', false, 0.25, NULL);
INSERT INTO public.records VALUES ('01a2c40c82d8d9a42539f76e962778db', 'cut', 'chatcmpl-1', '9e01127a0cfe9023d9c6d46714699519', '2026-12-30 04:49:43.992858+05:45', 'gateway-0', 'gateway', 'default', 'r1', '{"node": "node-1", "zone": "zürich-a", "engine_version": "0.32.0"}', 'm', 'chat', 'chat', true, 'Zürich''s "loans"', 'a529d592c2ec40731ca4189a', 'e3e2700830ffa0e2146f39f4', '0012', 'batch', 't-66803da698', 'low', 1099511627776, 1, false, false, 0, 3771, 200, NULL, 1, '[]', 1, 'truncated', 'ended_early', NULL, NULL, NULL, NULL, NULL, NULL, '[[32, "a2a54c5603533290"], [64, "87099bf76b1f67f8"], [96, "41462bdf48f06f4f"], [128, "557a32fd8caf8421"], [160, "3e2024c6d2aedc6f"], [192, "b8e123cef1ffc511"], [224, "adfa13f1ff390599"], [256, "99d1fb4993439477"], [320, "baedc1415278366c"], [384, "3e0626c050064a05"], [448, "30903659b1d89977"], [512, "4a73e73c20ba7398"], [640, "f4062fdc8ecb62cb"], [768, "f7192c95cbe949b7"], [896, "c7fd8f6afefe5089"], [1024, "aed6efd0e6251784"], [1280, "25532098974dcee5"], [1536, "27ff23183d689112"], [1792, "9378df2bccd8a772"], [2048, "7b025f2e98f9cb95"], [2560, "1a2e85c6ea14749c"], [3072, "2e9151337dcba8df"], [3142, "aa83686673c746aa"], [3152, "febd3173edc5bce0"]]', 'unknown', NULL, NULL, NULL, NULL, 0.387, 4.141, 0, 0, 0.008, 0.365, 0.302, NULL, NULL, 4.901, 4.901, 10.129, NULL, 2, 2, 10.129, 10.129, '[[4.901, 10.129]]', 0, 0, 0, 0, 0.498, 15.528, 0, 8, 'throughput', 3, 2, 0.3333333333333333, 0.87, 1.748, 442.551, 0.3333333333333333, 2, NULL, 'vllm', false, 0.25, NULL);
INSERT INTO public.records VALUES ('01a2c40c82f4716ae32d7b760b28c461', 'unstreamed', 'chatcmpl-1', '762f4bff1df69b1b3a069934bbca7cb7', '2026-12-30 04:49:44.020579+05:45', 'gateway-0', 'gateway', 'default', 'r1', '{"node": "node-1", "zone": "zürich-a", "engine_version": "0.32.0"}', 'm', 'chat', 'chat', false, 'Zürich''s "loans"', 'a529d592c2ec40731ca4189a', 'e3e2700830ffa0e2146f39f4', '0012', 'batch', 't-66803da698', 'low', 1099511627776, 1, false, false, 0, 3772, 200, 'stop', 1, '[]', 1, 'ok', NULL, NULL, 10, NULL, NULL, 3, NULL, '[[32, "a2a54c5603533290"], [64, "87099bf76b1f67f8"], [96, "41462bdf48f06f4f"], [128, "557a32fd8caf8421"], [160, "3e2024c6d2aedc6f"], [192, "b8e123cef1ffc511"], [224, "adfa13f1ff390599"], [256, "99d1fb4993439477"], [320, "baedc1415278366c"], [384, "3e0626c050064a05"], [448, "30903659b1d89977"], [512, "4a73e73c20ba7398"], [640, "f4062fdc8ecb62cb"], [768, "f7192c95cbe949b7"], [896, "c7fd8f6afefe5089"], [1024, "049846eb57ac5955"], [1280, "24eda6d766a08b93"], [1536, "d8af1f0f6184ad68"], [1792, "594176653b461f68"], [2048, "09ed5bd11fa3f170"], [2560, "4e41f419d8634093"], [3072, "9672e3ff06f21fd6"], [3142, "e82864a7f7f090fa"], [3152, "dea774e8e3de1901"]]', 'unknown', NULL, NULL, NULL, NULL, 0.497, 1.055, 0, 0, 0.009, NULL, 6.639, NULL, NULL, NULL, NULL, NULL, NULL, NULL, NULL, NULL, NULL, NULL, NULL, NULL, 0, 8.204, NULL, 8.688, 0, 8, 'throughput', 3, 2, 0.3333333333333333, 0.87, 1.773, 467.223, 0.3333333333333333, 2, NULL, 'vllm', false, 0.25, NULL);
INSERT INTO public.records VALUES ('01a2c40c82ffcfed31106f51ef0dc804', 'refused', NULL, '906a30b337a3adb67c4d7b71ba0ae64b', '2026-12-30 04:49:44.031165+05:45', 'gateway-0', 'gateway', NULL, NULL, NULL, NULL, 'other', NULL, NULL, NULL, NULL, NULL, NULL, 'interactive', NULL, NULL, NULL, NULL, NULL, NULL, NULL, NULL, 404, NULL, 0, '[]', NULL, 'rejected', 'route_not_allowed', NULL, NULL, NULL, NULL, NULL, NULL, NULL, 'unknown', NULL, NULL, NULL, NULL, NULL, NULL, NULL, NULL, NULL, NULL, NULL, NULL, NULL, NULL, NULL, NULL, NULL, NULL, NULL, NULL, NULL, NULL, NULL, NULL, 0, 0, NULL, 0.262, NULL, NULL, NULL, NULL, NULL, NULL, NULL, NULL, NULL, NULL, NULL, NULL, NULL, NULL, NULL, NULL);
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
