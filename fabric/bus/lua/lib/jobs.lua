-- Reads and writes jobs' hashes. A job is read at most once per call, and written back by `Job.write`.
--
-- In Lua a job is { id, key, attempt, size, tokens, readers, compact }, plus `spec` and `state` once `Job.get`
-- has decoded them. Three more fields last only for the call:
--   discarded  its output was dropped, so what the journal has of it is not wanted either
--   expires    when its keys are to expire; 0 deletes them
--   reporter   the worker that reported the attempt's end, and so needs no command to stop
local KEY = import 'schema'
local call, report = import 'base'

local Job = {}
local jobs, unsaved = {}, {}

local function load(id, ...)
  local key = KEY.job .. id
  local fields = call('HMGET', key, 'attempt', 'size', 'compact_size', 'tokens', 'readers', ...)
  local attempt, size, compact_size, tokens, readers, spec, state = unpack(fields)
  jobs[id] = attempt and {
    id = id, key = key, attempt = attempt, size = tonumber(compact_size or size), readers = readers,
    compact = compact_size and true, tokens = tokens or '0',
  }
  return jobs[id], spec, state
end

-- The job without its JSON, which is enough to append output. False if there is no such job.
function Job.peek(id)
  return jobs[id] or (load(id))
end

-- The whole job, or false if there is none. Raises an error if its hash is damaged.
function Job.get(id)
  local job, spec, state = jobs[id], nil, nil
  if job == nil then
    job, spec, state = load(id, 'spec', 'state')
  elseif job and not job.spec then
    spec, state = unpack(call('HMGET', job.key, 'spec', 'state'))
  end
  if job and not job.spec then
    spec, state = cjson.decode(spec), cjson.decode(state)
    if not (spec.priority and state.age) then error("the job's record is damaged") end
    job.spec, job.state = spec, state
  end
  return job
end

-- A job that an index lists, and that should therefore exist. Otherwise it is reported, and nil.
function Job.listed(id)
  local ok, job = pcall(Job.get, id)
  if ok and job then return job end
  report(id, job or "the job's record is missing")
end

function Job.save(job)
  unsaved[job] = true
end

function Job.add(job)
  jobs[job.id], unsaved[job] = job, true
end

-- An attempt counts toward max_attempts from when it starts.
function Job.count_attempt(job)
  local state = job.state
  if state.counted then return end
  state.counted, state.attempts = true, state.attempts + 1
  unsaved[job] = true
end

function Job.stream(job)
  return job.compact and KEY.compact_output .. job.id or KEY.output .. job.id
end

-- Sets the expiry of the job's keys. At 0 they are deleted.
function Job.expire(id, at)
  local key, body = KEY.job .. id, KEY.body .. id
  if at == 0 then return call('DEL', key, body, KEY.output .. id, KEY.compact_output .. id) end
  at = string.format('%.0f', at)
  call('PEXPIREAT', key, at)
  call('PEXPIREAT', Job.stream(Job.peek(id)), at)
  call('PEXPIREAT', body, at)
end

function Job.write()
  for job in pairs(unsaved) do
    if job.expires ~= 0 then call('HSET', job.key, 'attempt', job.attempt, 'state', cjson.encode(job.state)) end
    if job.expires then Job.expire(job.id, job.expires) end
  end
end

-- When an unfinished job's body and output expire, in case no process is left to end the job.
function Job.fallback_expiry(job)
  return job.state.submitted + job.spec.timeout + job.spec.keep + 3600000
end

return Job
