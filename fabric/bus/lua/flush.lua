#!lua flags=allow-oom
-- Stores and publishes a worker's new output for all its jobs, and ends the attempts that have ended.
-- params: `FlushParams`
-- bytes:  for each group of the journal entry, its readers and its records; then each `Update`'s fields
-- reply:  a `FlushReply`, with its maps as flat lists; or 1 if it would be empty
local CONST, KEY, PACK = import 'schema'
local call, params, report, guard, reply, min_version = import 'base'
local Publisher = import 'publisher'

local journal, epoch_key = KEY.journal .. params.worker, KEY.epoch .. params.worker
local last_record = 1 + 2 * (params.groups or 0)

-- The token path: one fence, one write, and a message for each inbox. The records are not opened.
-- XADD refuses an id that it has had, so a repeated call adds nothing.
local function append_to_journal()
  if call('GET', epoch_key) ~= params.epoch then return false end
  local added = redis.pcall('XADD', journal, 'NOMKSTREAM', params.entry, unpack(ARGV, 2, last_record))
  if type(added) ~= 'string' then return false end
  for at = 2, last_record, 2 do
    local records = ARGV[at + 1]
    for inbox in string.gmatch(ARGV[at], '%S+') do
      Publisher.add(KEY.inbox_channel .. inbox, PACK.Delivery {
        job = '', attempt = '', offset = 0, data = records, head = nil, outcome = nil,
      })
    end
  end
  return true
end

-- Most calls return here. Redis defines a script's functions on every call, so the rest would triple their cost.
local fenced_out = params.groups and not append_to_journal()
if #ARGV == last_record and not (fenced_out or params.trim) then
  Publisher.send()
  return reply(1)
end

local Job = import 'jobs'
local Output, grown = import 'output'
local RotatingHash = import 'rotating_hash'

local unapplied, readers = {}, {}
local function add_pair(list, key, value)
  list[#list + 1], list[#list + 2] = key, value
end

local ended = {} -- { job, result, data } for each attempt that ends in this call

-- Stores what an update says beside its output: a `FlushMetadata`, and the head of the engine's reply.
local function store_metadata(job, metadata, reaches_end)
  local RESPONSES_KEPT = 24 * 3600 * 1000
  local state = job.state
  if metadata.head then call('HSET', job.key, 'head', metadata.head) end
  if metadata.resume and reaches_end then
    state.resume, state.needs, state.trailer = metadata.resume, metadata.needs, metadata.trailer
  end
  if metadata.model then state.model = metadata.model end
  if metadata.first_output and not state.first_output then
    state.first_output, state.input_estimate = state.began + metadata.first_output, metadata.input_estimate
  end
  if metadata.compact and state.compact and job.size == 0 then job.compact = min_version >= CONST.COMPACT_VERSION end
  for _, checkpoint in ipairs(metadata.checkpoints or {}) do
    call('HSET', job.key, string.format('checkpoint:%d', checkpoint.start), cjson.encode(checkpoint))
  end
  if metadata.response then
    local response, engine = unpack(metadata.response)
    RotatingHash.set(KEY.responses, { response, params.worker .. ' ' .. engine }, RESPONSES_KEPT)
  end
end

local function store_output(job, at, head)
  local offset, data = tonumber(ARGV[at + CONST.Update.offset]), ARGV[at + CONST.Update.data]
  local token_ids, folds_to = ARGV[at + CONST.Update.token_ids], tonumber(ARGV[at + CONST.Update.folds_to])
  local tokens = ARGV[at + CONST.Update.tokens]
  if folds_to > 0 then return Output.store(job, folds_to, data, tokens, token_ids, true) end
  Output.append(job, offset, data, tokens, token_ids, head)
  if job.compact then add_pair(readers, job.attempt, job.readers) end
end

-- Applies the update whose fields follow ARGV[at]. If it cannot, returns REFUSED or the size of the output.
local function apply(at)
  local id, attempt = ARGV[at + CONST.Update.job], ARGV[at + CONST.Update.attempt]
  local offset, data = tonumber(ARGV[at + CONST.Update.offset]), ARGV[at + CONST.Update.data]
  local metadata = ARGV[at + CONST.Update.metadata]
  local job = metadata == '' and Job.peek(id) or Job.get(id)
  if not job and call('HEXISTS', KEY.running .. params.worker, id) == 1 then
    report(id, "the job's record is missing")
  end
  if not job or job.attempt ~= attempt then return CONST.REFUSED end
  if offset > job.size then return job.size end
  if metadata == '' then
    store_output(job, at)
    return nil
  end

  local head, upstream_error = ARGV[at + CONST.Update.head], ARGV[at + CONST.Update.upstream_error]
  metadata = cjson.decode(metadata)
  metadata.head, metadata.upstream_error = head ~= '' and head or nil, upstream_error ~= '' and upstream_error or nil
  if metadata.prefill and job.state.prefill ~= params.worker then return CONST.REFUSED end
  Job.count_attempt(job) -- Redis may have lost the attempt's start
  if not metadata.prefill then
    store_metadata(job, metadata, offset + #data >= job.size)
    store_output(job, at, metadata.head)
  end
  Job.save(job)
  if metadata.kind then ended[#ended + 1] = { job, metadata, data } end
end

local broken
for at = last_record, #ARGV - 1, CONST.Update.FIELDS do
  local id, attempt = ARGV[at + CONST.Update.job], ARGV[at + CONST.Update.attempt]
  local ok, verdict = pcall(apply, at)
  if not ok then
    report(id, verdict)
    verdict, broken = CONST.REFUSED, broken or {}
    broken[id] = attempt
  end
  if verdict then add_pair(unapplied, attempt, verdict) end
end
if params.trim then redis.pcall('XTRIM', journal, 'MINID', params.entry) end

-- Calls that end no attempt return here, before the dispatcher is defined.
if #ended == 0 and not (broken or fenced_out or next(grown)) then
  Job.write()
  Publisher.send()
  return reply({ unapplied, readers })
end

local now, stamp = import 'clock'
local commit = import 'dispatch'
local Journal = import 'journal'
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
  elseif result.kind == 'rejected' then
    Lifecycle.reject(job, result)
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
    if job.compact then guard(nil, Journal.fold, job) end
    guard(id, end_attempt, job, { kind = 'failed', reason = "Redis could not apply its worker's update" })
  end
end
commit()

-- Starts a new epoch, and lists the readers of every attempt that may use the journal in it. The keys
-- expire only in case no script is left to remove the worker.
local function new_epoch()
  local LIFETIME, epoch, running = 3600000, stamp(), call('HKEYS', KEY.running .. params.worker)
  for _, id in ipairs(running) do
    local job = Job.peek(id)
    if job and job.compact then add_pair(readers, job.attempt, job.readers) end
  end
  if #running > 0 then
    call('SET', epoch_key, epoch, 'PX', LIFETIME)
    redis.pcall('XADD', journal, params.entry, '', '') -- creates the journal
    call('PEXPIRE', journal, 2 * LIFETIME)
  end
  return epoch
end

if not fenced_out then return reply({ unapplied, readers }) end
readers = {}
return reply({ unapplied, readers, new_epoch() })
