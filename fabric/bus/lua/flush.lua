#!lua flags=allow-oom
-- Stores and publishes a worker's new output for all its jobs, and ends the attempts that have ended.
-- params: worker
-- bytes:  the fields of an `Update`, for each attempt
-- reply:  for each update that was not applied, {its index from 0, 'refused'} if the attempt may not
--         write, or {index, 'gap', size} if it starts past the `size` bytes that Redis has
local CONST, KEY = import 'schema'
local call, params, report, guard, reply = import 'base'
local Job = import 'jobs'
local Output, grown = import 'output'
local Publisher = import 'publisher'
local RotatingHash = import 'rotating_hash'

local ended = {} -- { job, result, data } for each attempt that ends in this call

-- Stores what an update says beside its output: a `FlushMetadata`, and the head of the engine's reply.
local function store_metadata(job, metadata, reaches_end)
  local RESPONSES_KEPT = 24 * 3600 * 1000
  local state = job.state
  if metadata.head then call('HSET', job.key, 'head', metadata.head) end
  if metadata.resume and reaches_end then
    state.resume, state.needs, state.closing = metadata.resume, metadata.needs, metadata.closing
  end
  if metadata.model then state.model = metadata.model end
  for _, checkpoint in ipairs(metadata.checkpoints or {}) do
    call('HSET', job.key, string.format('checkpoint:%d', checkpoint.start), cjson.encode(checkpoint))
  end
  if metadata.response then
    local response, engine = unpack(metadata.response)
    RotatingHash.set(KEY.responses, { response, params.worker .. ' ' .. engine }, RESPONSES_KEPT)
  end
end

-- Applies the update whose fields follow ARGV[at]. Returns nothing, or why it was not applied.
local function apply(at)
  local id, attempt = ARGV[at + CONST.Update.job], ARGV[at + CONST.Update.attempt]
  local offset, data = tonumber(ARGV[at + CONST.Update.offset]), ARGV[at + CONST.Update.data]
  local token_ids, metadata = ARGV[at + CONST.Update.token_ids], ARGV[at + CONST.Update.metadata]
  local job = metadata == '' and Job.peek(id) or Job.get(id)
  if not job and call('HEXISTS', KEY.running .. params.worker, id) == 1 then
    report(id, "the job's record is missing")
  end
  if not job or job.attempt ~= attempt then return 'refused' end
  if offset > job.size then return 'gap', job.size end
  if metadata == '' then return Output.append(job, offset, data, token_ids) end

  local head, upstream_error = ARGV[at + CONST.Update.head], ARGV[at + CONST.Update.upstream_error]
  metadata = cjson.decode(metadata)
  metadata.head, metadata.upstream_error = head ~= '' and head or nil, upstream_error ~= '' and upstream_error or nil
  if metadata.prefill and job.state.prefill ~= params.worker then return 'refused' end
  Job.count_attempt(job) -- Redis may have lost the attempt's start
  if not metadata.prefill then
    store_metadata(job, metadata, offset + #data >= job.size)
    Output.append(job, offset, data, token_ids, metadata.head)
  end
  Job.save(job)
  if metadata.kind then ended[#ended + 1] = { job, metadata, data } end
end

local unapplied, broken = {}, nil
for at = 1, #ARGV - 1, CONST.Update.FIELDS do
  local ok, verdict, size = pcall(apply, at)
  if not ok then
    report(ARGV[at + CONST.Update.job], verdict)
    verdict, broken = 'refused', broken or {}
    broken[ARGV[at + CONST.Update.job]] = ARGV[at + CONST.Update.attempt]
  end
  if verdict then unapplied[#unapplied + 1] = { (at - 1) / CONST.Update.FIELDS, verdict, size } end
end

-- Most calls end no attempt. They return here, since merely defining the dispatcher would double their cost.
if #ended == 0 and not broken and not next(grown) then
  Job.write()
  Publisher.send()
  return reply(unapplied)
end

local now = import 'clock'
local commit = import 'dispatch'
local Lifecycle = import 'lifecycle'
local Quotas = import 'quotas'
local Swapping = import 'swapping'
local Worker = import 'workers'

local worker = Worker.get(params.worker)

for _, attempt in ipairs(ended) do
  local job, result = attempt[1], attempt[2]
  if worker and (result.kind ~= 'done' or job.state.failed_on or worker.failure_runs) then
    local Outliers = import 'outliers'
    result.verdict = guard(job.id, Outliers.judge, job, worker, result)
  end
end

-- A request that the engine rejected is the caller's fault, so it counts neither way.
local function update_stats(job, result)
  if not worker or result.kind == 'rejected' or result.kind == 'not_found' and result.verdict == 'final' then return end
  if worker.model_turn then Swapping.note_ended(job, worker, result.kind == 'done') end
  local counter = result.kind == 'done' and 'succeeded' or 'failed'
  worker[counter], worker.seconds = worker[counter] + 1, worker.seconds + (now - job.state.began) / 1000
  Worker.put(worker.id, worker)
end

local function end_attempt(job, result, data)
  update_stats(job, result)
  if result.kind == 'done' and result.prefill then return Lifecycle.end_prefill(job, data) end
  job.reporter = params.worker
  if result.kind == 'done' then
    Lifecycle.finish(job, 'done', '', '', result)
  elseif result.kind == 'rejected' or result.verdict == 'final' and job.state.resume == 'restart' then
    Lifecycle.finish(job, 'failed', 'engine_error', 'The request was refused: ' .. result.reason, result)
  elseif result.kind == 'interrupted' then
    Lifecycle.finish(job, 'failed', 'stream_interrupted', result.reason .. '. Send the request again.', result)
  else
    Lifecycle.fail(job, params.worker, result)
  end
end

-- Charges a job's new output. If that is past a bound, the job fails and its output is freed.
local function charge_output(id)
  local job = Job.get(id)
  Quotas.charge(job)
  local bound = Quotas.overrun(job.spec)
  if not bound then return end
  Output.discard(job)
  Lifecycle.finish(job, 'failed', 'stream_interrupted', 'The answer was dropped: ' .. bound .. '.')
end

-- Many short results add up too, so a kept one is checked if it outweighs the body that it replaces.
for _, attempt in ipairs(ended) do
  local job = attempt[1]
  if job.spec.keep > 0 and job.size > job.spec.body_size then grown[job] = true end
end
for job in pairs(grown) do guard(job.id, charge_output, job.id) end
for _, attempt in ipairs(ended) do
  if not attempt[1].state.ended then guard(attempt[1].id, end_attempt, unpack(attempt)) end
end

-- An update that raised an error fails its attempt, so the job is retried only up to max_attempts.
for id, attempt in pairs(broken or {}) do
  local job = Job.listed(id)
  if job and job.attempt == attempt then
    Job.count_attempt(job)
    guard(id, end_attempt, job, { kind = 'failed', reason = "Redis could not apply its worker's update" })
  end
end
commit()
return reply(unapplied)
