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
    replica_preemptions bigint
);
CREATE TABLE public.tailgate_schema (
    version integer NOT NULL
);
INSERT INTO public.fleet_events VALUES ('01a2adb1bf9d07dbefc750a93d70069c', '2026-12-25 20:38:57.021285+05:45', 'gateway-0', 'joined', 'default', 'r0', NULL);
INSERT INTO public.fleet_events VALUES ('01a2adb1bf9d46f4f5e176428d32d9c0', '2026-12-25 20:38:57.021411+05:45', 'gateway-0', 'joined', 'default', 'r1', NULL);
INSERT INTO public.fleet_events VALUES ('01a2adb1c655897558a7f1be7bbd54b7', '2026-12-25 20:38:58.741862+05:45', 'gateway-0', 'settings_rejected', NULL, NULL, 'tailgate.yaml: is empty. The settings from before stay in force');
INSERT INTO public.records VALUES ('01a2adb1c09353c1d49e5cc2bf8df691', 'first', 'chatcmpl-1', '07ff6b1ad19b8f4dcce8ee695a20e03e', '2026-12-25 20:38:57.267739+05:45', 'gateway-0', 'gateway', 'default', 'r0', '{"node": "node-1", "zone": "zürich-a", "engine_version": "0.32.0"}', 'm', 'chat', 'chat', true, 'Zürich''s "loans"', '42e89ab1f88220ed0c7bcb11', '24823504a2915901db82ff37', '0012', 'batch', 't-b4868f18e3', 'low', 1099511627776, 1, false, false, 0, 3771, 200, 'stop', 1, '[]', 1, 'ok', NULL, NULL, 600, 16, 576, 4, 1, '[[32, "e60a197b344cf73e"], [64, "0db9b441dbb6d980"], [96, "8349fee095e1599e"], [128, "71b2fd3f8d72e3a6"], [160, "3b619a755bc85a09"], [192, "3cdcc92937d6da64"], [224, "1d9b5d2d68d7b785"], [256, "d2c580a484cd1de1"], [320, "a975ebd71a03fc93"], [384, "fb829ff8d789620c"], [448, "eee444238ebfd84f"], [512, "948c80f9cbd533b4"], [640, "abb92e9864ee0539"], [768, "99871460a24e8544"], [896, "3c8308522abed9e4"], [1024, "57cc2e12764b45b6"], [1280, "d446c34a1f40388e"], [1536, "f43c144fbcd943c9"], [1792, "6fecf05759a9635e"], [2048, "7acb9d67fbb82381"], [2560, "28adc8b889c226b0"], [3072, "c787586856320aa3"], [3142, "a29ea327388b36ac"], [3152, "dfae68e1f9d562c3"]]', 'miss', 'first_seen', NULL, NULL, 0.00018072000000000002, 0.44, 0.971, 0, 0, 0.302, 10.627, 0.314, 0.25, 1.5, 12.339, 23.429, 31.73, 10.577, 4, 4, 10.712, 11.09, '[[12.339, 11.09], [23.429, 10.712], [34.141, 9.928]]', 0, 0, 0, 0.924, 0.568, 44.637, 0, 8, 'throughput', 3, 2, 0.3333333333333333, 0.87, 0.261, 23.642, 0.3333333333333333, 2, NULL);
INSERT INTO public.records VALUES ('01a2adb1c0c2ce9011084ea904e87659', 'everything', 'chatcmpl-1', '4dad1d3c49be5c5d1731fc5866816d04', '2026-12-25 20:38:57.314172+05:45', 'gateway-0', 'gateway', 'default', 'r0', '{"node": "node-1", "zone": "zürich-a", "engine_version": "0.32.0"}', 'm', 'chat', 'chat', true, 'Zürich''s "loans"', '42e89ab1f88220ed0c7bcb11', '24823504a2915901db82ff37', '0012', 'batch', 't-b4868f18e3', 'low', 1099511627776, 1, false, false, 0, 3771, 200, 'stop', 1, '[]', 1, 'ok', NULL, NULL, 600, 16, 576, 4, 1, '[[32, "e60a197b344cf73e"], [64, "0db9b441dbb6d980"], [96, "8349fee095e1599e"], [128, "71b2fd3f8d72e3a6"], [160, "3b619a755bc85a09"], [192, "3cdcc92937d6da64"], [224, "1d9b5d2d68d7b785"], [256, "d2c580a484cd1de1"], [320, "a975ebd71a03fc93"], [384, "fb829ff8d789620c"], [448, "eee444238ebfd84f"], [512, "948c80f9cbd533b4"], [640, "abb92e9864ee0539"], [768, "99871460a24e8544"], [896, "3c8308522abed9e4"], [1024, "5a70ca55fddaf089"], [1280, "63fd205fcea3540c"], [1536, "a6bfaf036920cebd"], [1792, "1412ec8a8a958feb"], [2048, "7be143f1250c68f6"], [2560, "b616d857258586b1"], [3072, "08c742855309dc28"], [3142, "87884aad4225b67e"], [3152, "247d3fd166aa8908"]]', 'miss', 'prefix_changed', 'system', 960, 0.00018072000000000002, 0.312, 0.773, 0, 0, 0.007, 12.915, 0.314, 0.25, 1.5, 14.008, 24.072, 1320.984, 440.328, 4, 4, 10.595, 1300.324, '[[24.072, 1300.324], [1324.396, 10.595], [14.008, 10.064]]', 1, 0, 0, 3.23, 0.564, 1335.556, 0, 8, 'throughput', 3, 2, 0.3333333333333333, 0.87, 0.307, 69.775, 0.3333333333333333, 2, 2);
INSERT INTO public.records VALUES ('01a2adb1c5fbb0c1983f0503e484e166', 'retried', 'chatcmpl-1', 'c6a07a524b99db2603707e0791f53ea9', '2026-12-25 20:38:58.651422+05:45', 'gateway-0', 'gateway', 'default', 'r1', '{"node": "node-1", "zone": "zürich-a", "engine_version": "0.32.0"}', 'm', 'chat', 'chat', true, 'Zürich''s "loans"', '42e89ab1f88220ed0c7bcb11', '24823504a2915901db82ff37', '0012', 'batch', 't-b4868f18e3', 'low', 1099511627776, 1, false, false, 0, 3771, 200, 'stop', 2, '[{"ms": 0.306, "reason": "status_429", "replica": "r0"}]', 1, 'ok', NULL, NULL, 600, 16, 576, 4, 1, '[[32, "e60a197b344cf73e"], [64, "0db9b441dbb6d980"], [96, "8349fee095e1599e"], [128, "71b2fd3f8d72e3a6"], [160, "3b619a755bc85a09"], [192, "3cdcc92937d6da64"], [224, "1d9b5d2d68d7b785"], [256, "d2c580a484cd1de1"], [320, "a975ebd71a03fc93"], [384, "fb829ff8d789620c"], [448, "eee444238ebfd84f"], [512, "948c80f9cbd533b4"], [640, "abb92e9864ee0539"], [768, "99871460a24e8544"], [896, "3c8308522abed9e4"], [1024, "10bb27b70bdc9d97"], [1280, "e224e5b72ee70796"], [1536, "5ffef27d9a1b77c6"], [1792, "87e422afc308d86d"], [2048, "e8702430ccb8346e"], [2560, "1a05285c213747c3"], [3072, "1990ace4b3c72e33"], [3142, "9e0d8d8f5dc5304e"], [3152, "e16ec817df7b7eac"]]', 'miss', 'prefix_changed', 'system', 960, 0.00018072000000000002, 0.328, 4.893, 0, 0.306, 0.26, 10.648, 0.25, 0.25, 1.5, 16.436, 25.828, 29.73, 9.91, 4, 4, 9.723, 10.615, '[[25.828, 10.615], [36.443, 9.723], [16.436, 9.392]]', 0, 0, 0, 0.638, 0.468, 46.634, 0, 8, 'throughput', 3, 2, 0.3333333333333333, 0.87, 1.649, 325.099, 0.3333333333333333, 2, NULL);
INSERT INTO public.records VALUES ('01a2adb1c62b105b7aecb6691ed5fb9a', 'limited', NULL, 'afa9460317b9c72b4d3567f780323be1', '2026-12-25 20:38:58.699524+05:45', 'gateway-0', 'gateway', 'default', 'r0', '{"node": "node-1", "zone": "zürich-a", "engine_version": "0.32.0"}', 'm', 'chat', 'chat', true, 'Zürich''s "loans"', '42e89ab1f88220ed0c7bcb11', '24823504a2915901db82ff37', '0012', 'batch', 't-b4868f18e3', 'low', 1099511627776, 1, false, false, 0, 3771, 429, NULL, 2, '[{"ms": 0.286, "reason": "status_429", "replica": "r1"}, {"ms": 0.138, "reason": "status_429", "replica": "r0"}]', 1, 'upstream_error', NULL, 429, NULL, NULL, NULL, NULL, NULL, '[[32, "e60a197b344cf73e"], [64, "0db9b441dbb6d980"], [96, "8349fee095e1599e"], [128, "71b2fd3f8d72e3a6"], [160, "3b619a755bc85a09"], [192, "3cdcc92937d6da64"], [224, "1d9b5d2d68d7b785"], [256, "d2c580a484cd1de1"], [320, "a975ebd71a03fc93"], [384, "fb829ff8d789620c"], [448, "eee444238ebfd84f"], [512, "948c80f9cbd533b4"], [640, "abb92e9864ee0539"], [768, "99871460a24e8544"], [896, "3c8308522abed9e4"], [1024, "dc4f81d61d334011"], [1280, "331b1707bb802fc9"], [1536, "fcd576b1c13645e8"], [1792, "01ddc5a3091cca43"], [2048, "69ff0e160520a7c7"], [2560, "d7c3f2c1c46887e6"], [3072, "c3b2d82354b021a2"], [3142, "066f45105d6a2104"], [3152, "63a63bac02366c32"]]', 'unknown', NULL, NULL, NULL, NULL, 0.33, 6.305, 0, 0.286, 0.005, NULL, 0.108, NULL, NULL, NULL, NULL, NULL, NULL, NULL, NULL, NULL, NULL, NULL, NULL, NULL, 0, 0, NULL, 7.304, 0, 8, 'throughput', 3, 2, 0.3333333333333333, 0.87, 1.698, 394.452, 0.3333333333333333, 2, NULL);
INSERT INTO public.records VALUES ('01a2adb1c637368963ae5cce98d1a39a', 'cut', 'chatcmpl-1', '24222e5621ef42c14cae60f0077c5eb5', '2026-12-25 20:38:58.711726+05:45', 'gateway-0', 'gateway', 'default', 'r1', '{"node": "node-1", "zone": "zürich-a", "engine_version": "0.32.0"}', 'm', 'chat', 'chat', true, 'Zürich''s "loans"', '42e89ab1f88220ed0c7bcb11', '24823504a2915901db82ff37', '0012', 'batch', 't-b4868f18e3', 'low', 1099511627776, 1, false, false, 0, 3771, 200, NULL, 1, '[]', 1, 'truncated', 'ended_early', NULL, NULL, NULL, NULL, NULL, NULL, '[[32, "e60a197b344cf73e"], [64, "0db9b441dbb6d980"], [96, "8349fee095e1599e"], [128, "71b2fd3f8d72e3a6"], [160, "3b619a755bc85a09"], [192, "3cdcc92937d6da64"], [224, "1d9b5d2d68d7b785"], [256, "d2c580a484cd1de1"], [320, "a975ebd71a03fc93"], [384, "fb829ff8d789620c"], [448, "eee444238ebfd84f"], [512, "948c80f9cbd533b4"], [640, "abb92e9864ee0539"], [768, "99871460a24e8544"], [896, "3c8308522abed9e4"], [1024, "127d2dfdb7637608"], [1280, "ab0e859e4ad6dc6f"], [1536, "ce4e241195c474d4"], [1792, "c3170268f10439e3"], [2048, "37497eecdd69ff71"], [2560, "c3679122759a1ee5"], [3072, "1b5a37fa40f1d798"], [3142, "53d7ba8dbc652561"], [3152, "ff2863c27bb07805"]]', 'unknown', NULL, NULL, NULL, NULL, 4.597, 0.785, 0, 0, 0.007, 0.33, 0.275, NULL, NULL, 5.72, 5.72, 9.88, NULL, 2, 2, 9.88, 9.88, '[[5.72, 9.88]]', 0, 0, 0, 3.777, 0.287, 15.887, 0, 8, 'throughput', 3, 2, 0.3333333333333333, 0.87, 1.709, 385.204, 0.3333333333333333, 2, NULL);
INSERT INTO public.records VALUES ('01a2adb1c64dc30dc49e0f2d30dd4573', 'unstreamed', 'chatcmpl-1', 'cb6ee6d19a8607940680e3ee76615257', '2026-12-25 20:38:58.733315+05:45', 'gateway-0', 'gateway', 'default', 'r0', '{"node": "node-1", "zone": "zürich-a", "engine_version": "0.32.0"}', 'm', 'chat', 'chat', false, 'Zürich''s "loans"', '42e89ab1f88220ed0c7bcb11', '24823504a2915901db82ff37', '0012', 'batch', 't-b4868f18e3', 'low', 1099511627776, 1, false, false, 0, 3772, 200, 'stop', 1, '[]', 1, 'ok', NULL, NULL, 10, 0, NULL, 3, NULL, '[[32, "e60a197b344cf73e"], [64, "0db9b441dbb6d980"], [96, "8349fee095e1599e"], [128, "71b2fd3f8d72e3a6"], [160, "3b619a755bc85a09"], [192, "3cdcc92937d6da64"], [224, "1d9b5d2d68d7b785"], [256, "d2c580a484cd1de1"], [320, "a975ebd71a03fc93"], [384, "fb829ff8d789620c"], [448, "eee444238ebfd84f"], [512, "948c80f9cbd533b4"], [640, "abb92e9864ee0539"], [768, "99871460a24e8544"], [896, "3c8308522abed9e4"], [1024, "9042c3d54c103ad3"], [1280, "5a602744d24de575"], [1536, "2f683913e3fe61ef"], [1792, "eaae2e6136e89f3b"], [2048, "65586bf46bc44a4c"], [2560, "81594a2a82f11e35"], [3072, "7f7a6f83d8372dd6"], [3142, "4af42a7bbfccc3bf"], [3152, "28dea57e1aea5b21"]]', 'miss', 'too_short', NULL, NULL, 6.300000000000001e-06, 0.273, 0.737, 0, 0, 0.007, NULL, 0.244, NULL, NULL, NULL, NULL, NULL, NULL, NULL, NULL, NULL, NULL, NULL, NULL, NULL, 0, 0, NULL, 1.609, 0, 8, 'throughput', 3, 2, 0.3333333333333333, 0.87, 1.726, 422.236, 0.3333333333333333, 2, NULL);
INSERT INTO public.records VALUES ('01a2adb1c6525766614a2ea74f6a1da8', 'refused', NULL, '37c6ea7d2a8063c759f4c0bdf97fe643', '2026-12-25 20:38:58.738772+05:45', 'gateway-0', 'gateway', NULL, NULL, NULL, NULL, 'other', NULL, NULL, NULL, NULL, NULL, NULL, 'interactive', NULL, NULL, NULL, NULL, NULL, NULL, NULL, NULL, 404, NULL, 0, '[]', NULL, 'rejected', 'route_not_allowed', NULL, NULL, NULL, NULL, NULL, NULL, NULL, 'unknown', NULL, NULL, NULL, NULL, NULL, NULL, NULL, NULL, NULL, NULL, NULL, NULL, NULL, NULL, NULL, NULL, NULL, NULL, NULL, NULL, NULL, NULL, NULL, NULL, 0, 0, NULL, 0.247, NULL, NULL, NULL, NULL, NULL, NULL, NULL, NULL, NULL, NULL, NULL, NULL);
INSERT INTO public.tailgate_schema VALUES (1);
ALTER TABLE ONLY public.fleet_events
    ADD CONSTRAINT fleet_events_pkey PRIMARY KEY (event_id);
ALTER TABLE ONLY public.records
    ADD CONSTRAINT records_pkey PRIMARY KEY (record_id);
ALTER TABLE ONLY public.tailgate_schema
    ADD CONSTRAINT tailgate_schema_pkey PRIMARY KEY (version);
CREATE INDEX fleet_events_by_time ON public.fleet_events USING btree (at);
CREATE INDEX long_records ON public.records USING btree (started_at, total_ms) WHERE (total_ms > (60000)::double precision);
CREATE INDEX records_by_model ON public.records USING btree (model, started_at);
CREATE INDEX records_by_request ON public.records USING btree (request_id);
CREATE INDEX records_by_time ON public.records USING btree (started_at, record_id);
CREATE INDEX records_by_trace ON public.records USING btree (trace_id);
CREATE INDEX records_by_upstream_request ON public.records USING btree (upstream_request_id);
