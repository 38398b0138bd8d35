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
INSERT INTO public.fleet_events VALUES ('01a2c41f45fda578a6d0098243df69af', '2026-12-30 05:10:13.597839+05:45', 'gateway-0', 'joined', 'default', 'r0', NULL);
INSERT INTO public.fleet_events VALUES ('01a2c41f45fdadfee4e15aa753ff132c', '2026-12-30 05:10:13.59799+05:45', 'gateway-0', 'joined', 'default', 'r1', NULL);
INSERT INTO public.fleet_events VALUES ('01a2c41f5bc0c2b37cd7fe6b6a9c0d94', '2026-12-30 05:10:19.16821+05:45', 'gateway-0', 'settings_rejected', NULL, NULL, 'tailgate.yaml: is empty. The settings from before stay in force');
INSERT INTO public.records VALUES ('01a2c41f531e8a651b95838c7e9c1945', 'first', 'chatcmpl-1', 'dd2d2a24d52502a4f9b693be18db81f3', '2026-12-30 05:10:16.958761+05:45', 'gateway-0', 'gateway', 'default', 'r0', '{"node": "node-1", "zone": "zürich-a", "engine_version": "0.32.0"}', 'm', 'chat', 'chat', true, 'Zürich''s "loans"', '54506de5dcbbb2bcbcbd9bcf', '86d35b6218f64038f45e4ced', '0012', 'batch', 't-3f7047873d', 'low', 1099511627776, 1, false, false, 0, 3771, 200, 'stop', 1, '[]', 1, 'ok', NULL, NULL, 600, 16, 576, 4, 1, '[[32, "94855a48493ccaf3"], [64, "16799f215de8d8b0"], [96, "dd413a738bc798c8"], [128, "d06004b5fc899ebd"], [160, "b108f3184d790b05"], [192, "283692691d2f7fd8"], [224, "7dc52c68a5dbb978"], [256, "6ebf51b70255590d"], [320, "f4443d4c6231391c"], [384, "d481427a951f7d0f"], [448, "1017bff37ff77071"], [512, "299a3b8ee6d204f4"], [640, "61b93d2120779e00"], [768, "3ef820ec8fcd2a83"], [896, "b277a9caa0e215d7"], [1024, "f32e25691d294d57"], [1280, "782ba0922ccc4c8e"], [1536, "b009535722f25504"], [1792, "0cf776d641c7d0f7"], [2048, "cfbc8e825e15c6f6"], [2560, "8ed7677ab39baf0f"], [3072, "e057cd392a7c05c3"], [3142, "161ba6ff1e635c23"], [3152, "a316ed3f511c2847"]]', 'miss', 'first_seen', NULL, NULL, 0.00018072000000000002, 1.214, 11.804, 0, 0, 2.544, 11.147, 0.596, 0.25, 1.5, 26.709, 37.581, 50.048, 16.683, 4, 4, 10.872, 29.445, '[[37.581, 29.445], [26.709, 10.872], [67.026, 9.731]]', 0, 0, 0, 26.585, 4.676, 81.433, 0, 8, 'throughput', 3, 2, 0.3333333333333333, 0.87, 3.373, 185.894, 0.3333333333333333, 2, NULL, 'vllm', false, 0.25, 1, NULL);
INSERT INTO public.records VALUES ('01a2c41f5387f78e7b411e80f59e4adb', 'everything', 'chatcmpl-1', '7f2d7b4e94b833690b6b8a9c2fc66d79', '2026-12-30 05:10:17.062969+05:45', 'gateway-0', 'gateway', 'default', 'r1', '{"node": "node-1", "zone": "zürich-a", "engine_version": "0.32.0"}', 'm', 'chat', 'chat', true, 'Zürich''s "loans"', '54506de5dcbbb2bcbcbd9bcf', '86d35b6218f64038f45e4ced', '0012', 'batch', 't-3f7047873d', 'low', 1099511627776, 1, false, false, 0, 3771, 200, 'stop', 1, '[]', 1, 'ok', NULL, NULL, 600, 16, 576, 4, 1, '[[32, "94855a48493ccaf3"], [64, "16799f215de8d8b0"], [96, "dd413a738bc798c8"], [128, "d06004b5fc899ebd"], [160, "b108f3184d790b05"], [192, "283692691d2f7fd8"], [224, "7dc52c68a5dbb978"], [256, "6ebf51b70255590d"], [320, "f4443d4c6231391c"], [384, "d481427a951f7d0f"], [448, "1017bff37ff77071"], [512, "299a3b8ee6d204f4"], [640, "61b93d2120779e00"], [768, "3ef820ec8fcd2a83"], [896, "b277a9caa0e215d7"], [1024, "7c2373e46274457f"], [1280, "977b4c29fc4170bf"], [1536, "751db00a9a8457c9"], [1792, "28aefb393cd0966c"], [2048, "e563c3bf89716f04"], [2560, "20c2a139031a16af"], [3072, "3289f1068d1b3049"], [3142, "b71f762821a44db7"], [3152, "29f1848e65c41a29"]]', 'miss', 'prefix_changed', 'system', 960, 0.00018072000000000002, 0.846, 12.849, 0, 0, 8.661, 11.282, 0.798, 0.25, 1.5, 33.638, 53.059, 1332.505, 444.168, 4, 4, 19.422, 1300.029, '[[53.059, 1300.029], [33.638, 19.422], [1353.089, 13.054]]', 1, 0, 0, 37.442, 6.938, 1373.081, 0, 8, 'throughput', 3, 2, 0.3333333333333333, 0.87, 3.478, 285.625, 0.3333333333333333, 2, 1, 'vllm', false, 0.25, 1, NULL);
INSERT INTO public.records VALUES ('01a2c41f58ff2164a950ea49bc391e7a', 'retried', 'chatcmpl-1', '154df8c36d406eece36d98ddc0d61dc6', '2026-12-30 05:10:18.463885+05:45', 'gateway-0', 'gateway', 'default', 'r1', '{"node": "node-1", "zone": "zürich-a", "engine_version": "0.32.0"}', 'm', 'chat', 'chat', true, 'Zürich''s "loans"', '54506de5dcbbb2bcbcbd9bcf', '86d35b6218f64038f45e4ced', '0012', 'batch', 't-3f7047873d', 'low', 1099511627776, 1, false, false, 0, 3771, 200, 'stop', 2, '[{"ms": 14.334, "reason": "status_429", "replica": "r0"}]', 1, 'ok', NULL, NULL, 600, 16, 576, 4, 1, '[[32, "94855a48493ccaf3"], [64, "16799f215de8d8b0"], [96, "dd413a738bc798c8"], [128, "d06004b5fc899ebd"], [160, "b108f3184d790b05"], [192, "283692691d2f7fd8"], [224, "7dc52c68a5dbb978"], [256, "6ebf51b70255590d"], [320, "f4443d4c6231391c"], [384, "d481427a951f7d0f"], [448, "1017bff37ff77071"], [512, "299a3b8ee6d204f4"], [640, "61b93d2120779e00"], [768, "3ef820ec8fcd2a83"], [896, "b277a9caa0e215d7"], [1024, "f9433b88f6c41f9d"], [1280, "ed46be9cc34f717c"], [1536, "0119feecb6332e39"], [1792, "130e8aca47e6f55b"], [2048, "6a4bf3cbe067eeb3"], [2560, "ad44b8ac55310b47"], [3072, "30628e9a2c66fb2c"], [3142, "ee5e5a90f907053a"], [3152, "e45d4f71c57d4abe"]]', 'miss', 'prefix_changed', 'system', 960, 0.00018072000000000002, 30.351, 11.32, 0, 14.334, 0.01, 38.809, 17.16, 0.25, 1.5, 94.824, 117.296, 49.525, 16.508, 4, 4, 13.879, 22.472, '[[94.824, 22.472], [117.296, 13.879], [131.175, 13.174]]', 0, 0, 0, 10.243, 0.708, 145.057, 0, 8, 'throughput', 3, 2, 0.3333333333333333, 0.87, 4.922, 683.198, 0.3333333333333333, 2, NULL, 'vllm', false, 0.25, 1, NULL);
INSERT INTO public.records VALUES ('01a2c41f59c430b174e9acc5ed2dbb15', 'limited', NULL, 'd7fe6673461cfd7872c5a8eb740490c9', '2026-12-30 05:10:18.660933+05:45', 'gateway-0', 'gateway', 'default', 'r0', '{"node": "node-1", "zone": "zürich-a", "engine_version": "0.32.0"}', 'm', 'chat', 'chat', true, 'Zürich''s "loans"', '54506de5dcbbb2bcbcbd9bcf', '86d35b6218f64038f45e4ced', '0012', 'batch', 't-3f7047873d', 'low', 1099511627776, 1, false, false, 0, 3771, 429, NULL, 2, '[{"ms": 0.506, "reason": "status_429", "replica": "r1"}, {"ms": 39.824, "reason": "status_429", "replica": "r0"}]', 1, 'upstream_error', NULL, 429, NULL, NULL, NULL, NULL, NULL, '[[32, "94855a48493ccaf3"], [64, "16799f215de8d8b0"], [96, "dd413a738bc798c8"], [128, "d06004b5fc899ebd"], [160, "b108f3184d790b05"], [192, "283692691d2f7fd8"], [224, "7dc52c68a5dbb978"], [256, "6ebf51b70255590d"], [320, "f4443d4c6231391c"], [384, "d481427a951f7d0f"], [448, "1017bff37ff77071"], [512, "299a3b8ee6d204f4"], [640, "61b93d2120779e00"], [768, "3ef820ec8fcd2a83"], [896, "b277a9caa0e215d7"], [1024, "907b5247b55140db"], [1280, "fbfb3bc7f7bfeb11"], [1536, "ddbd6ede7e3acda6"], [1792, "a524c8548656b4f9"], [2048, "f5375e66afda700a"], [2560, "e6088b7006b47b45"], [3072, "5e3d52a056f5d1a1"], [3142, "c05be3000e4e0035"], [3152, "31ef70d4f3e124ae"]]', 'unknown', NULL, NULL, NULL, NULL, 7.668, 1.867, 0, 0.506, 0.008, NULL, 39.692, NULL, NULL, NULL, NULL, NULL, NULL, NULL, NULL, NULL, NULL, NULL, NULL, NULL, 0, 30.44, NULL, 50.373, 0, 8, 'throughput', 3, 2, 0.3333333333333333, 0.87, 5.073, 830.3, 0.3333333333333333, 2, NULL, 'vllm', false, 0.25, 1, NULL);
INSERT INTO public.records VALUES ('01a2c41f5a1858969167d2c28b0876ca', 'cut', 'chatcmpl-1', 'bf15b0f1c7962bbe68a1b510d34e409a', '2026-12-30 05:10:18.74466+05:45', 'gateway-0', 'gateway', 'default', 'r1', '{"node": "node-1", "zone": "zürich-a", "engine_version": "0.32.0"}', 'm', 'chat', 'chat', true, 'Zürich''s "loans"', '54506de5dcbbb2bcbcbd9bcf', '86d35b6218f64038f45e4ced', '0012', 'batch', 't-3f7047873d', 'low', 1099511627776, 1, false, false, 0, 3771, 200, NULL, 1, '[]', 1, 'truncated', 'ended_early', NULL, NULL, NULL, NULL, NULL, NULL, '[[32, "94855a48493ccaf3"], [64, "16799f215de8d8b0"], [96, "dd413a738bc798c8"], [128, "d06004b5fc899ebd"], [160, "b108f3184d790b05"], [192, "283692691d2f7fd8"], [224, "7dc52c68a5dbb978"], [256, "6ebf51b70255590d"], [320, "f4443d4c6231391c"], [384, "d481427a951f7d0f"], [448, "1017bff37ff77071"], [512, "299a3b8ee6d204f4"], [640, "61b93d2120779e00"], [768, "3ef820ec8fcd2a83"], [896, "b277a9caa0e215d7"], [1024, "30cbf6f81ae9d5c4"], [1280, "a8943eee0216aeb9"], [1536, "89389f5fa9df707c"], [1792, "4eea8b22d8a86f41"], [2048, "098f20beab128ffb"], [2560, "4f499e54e6bb18a9"], [3072, "d4a30dd18a4a5979"], [3142, "24ea9fa98d458ba7"], [3152, "8d7d51fbf93e0fdd"]]', 'unknown', NULL, NULL, NULL, NULL, 24.656, 30.18, 0, 0, 0.009, 20.328, 20.245, NULL, NULL, 75.173, 75.173, 33.534, NULL, 2, 2, 33.534, 33.534, '[[75.173, 33.534]]', 0, 0, 0, 47.969, 0.528, 109.235, 0, 8, 'throughput', 3, 2, 0.3333333333333333, 0.87, 5.202, 962.843, 0.3333333333333333, 2, NULL, 'vllm', false, 0.25, 1, NULL);
INSERT INTO public.records VALUES ('01a2c41f5b16bc4c1875e49a14039e08', 'unstreamed', 'chatcmpl-1', 'd17f50323cc409483ffea5f576866aa1', '2026-12-30 05:10:18.988924+05:45', 'gateway-0', 'gateway', 'default', 'r1', '{"node": "node-1", "zone": "zürich-a", "engine_version": "0.32.0"}', 'm', 'chat', 'chat', false, 'Zürich''s "loans"', '54506de5dcbbb2bcbcbd9bcf', '86d35b6218f64038f45e4ced', '0012', 'batch', 't-3f7047873d', 'low', 1099511627776, 1, false, false, 0, 3772, 200, 'stop', 1, '[]', 1, 'ok', NULL, NULL, 10, 0, NULL, 3, NULL, '[[32, "94855a48493ccaf3"], [64, "16799f215de8d8b0"], [96, "dd413a738bc798c8"], [128, "d06004b5fc899ebd"], [160, "b108f3184d790b05"], [192, "283692691d2f7fd8"], [224, "7dc52c68a5dbb978"], [256, "6ebf51b70255590d"], [320, "f4443d4c6231391c"], [384, "d481427a951f7d0f"], [448, "1017bff37ff77071"], [512, "299a3b8ee6d204f4"], [640, "61b93d2120779e00"], [768, "3ef820ec8fcd2a83"], [896, "b277a9caa0e215d7"], [1024, "1ea0cdc044469590"], [1280, "3a7a08e7380fe8bd"], [1536, "51be834c6d647cd5"], [1792, "28f33625354364ea"], [2048, "ee58b7429eaab48d"], [2560, "309716aea0637423"], [3072, "f190feeba1148d7c"], [3142, "0f9ac8fb615fd288"], [3152, "49b77f6a64b7aa2e"]]', 'miss', 'too_short', NULL, NULL, 6.300000000000001e-06, 17.047, 26.801, 0, 0, 0.015, NULL, 0.615, NULL, NULL, NULL, NULL, NULL, NULL, NULL, NULL, NULL, NULL, NULL, NULL, NULL, 0, 13.559, NULL, 45.14, 0, 8, 'throughput', 3, 2, 0.3333333333333333, 0.87, 5.421, 45.447, 0.3333333333333333, 2, NULL, 'vllm', false, 0.25, 1, NULL);
INSERT INTO public.records VALUES ('01a2c41f5b71c06ab2880e8a56b74266', 'refused', NULL, '2366ec9bba51f2384badb59106d0c1ce', '2026-12-30 05:10:19.089705+05:45', 'gateway-0', 'gateway', NULL, NULL, NULL, NULL, 'other', NULL, NULL, NULL, NULL, NULL, NULL, 'interactive', NULL, NULL, NULL, NULL, NULL, NULL, NULL, NULL, 404, NULL, 0, '[]', NULL, 'rejected', 'route_not_allowed', NULL, NULL, NULL, NULL, NULL, NULL, NULL, 'unknown', NULL, NULL, NULL, NULL, NULL, NULL, NULL, NULL, NULL, NULL, NULL, NULL, NULL, NULL, NULL, NULL, NULL, NULL, NULL, NULL, NULL, NULL, NULL, NULL, 0, 0, NULL, 0.459, NULL, NULL, NULL, NULL, NULL, NULL, NULL, NULL, NULL, NULL, NULL, NULL, NULL, NULL, NULL, NULL, NULL);
INSERT INTO public.tailgate_retention VALUES ('gateway-0:0', 604800, '2026-12-30 05:10:15.04149+05:45');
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
