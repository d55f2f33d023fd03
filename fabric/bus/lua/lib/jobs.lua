-- A job's record.
--
-- job:ID          hash: spec (JSON, fixed), state (JSON), and apart from them what the token path
--                 needs: attempt, size, readers. Also seen, head, handoff and outcome.
-- body:ID         the request's body
-- out:ID          the output stream
-- due             sorted set of the unfinished jobs, by when each must next be looked at
-- kept            sorted set of the finished jobs that are kept, by when each expires
--#include base

local Job = {}
local jobs, changed_jobs = {}, {}

local function load(id, ...)
  local key = P .. 'job:' .. id
  local fields = call('HMGET', key, 'attempt', 'size', 'readers', ...)
  jobs[id] = fields[1] and { id = id, key = key, attempt = fields[1], size = tonumber(fields[2]), readers = fields[3] }
  return jobs[id], fields[4], fields[5]
end

-- Only what it takes to append output.
function Job.peek(id)
  return jobs[id] or (load(id))
end

function Job.get(id)
  local job, spec, state = jobs[id], nil, nil
  if job == nil then
    job, spec, state = load(id, 'spec', 'state')
  elseif job and not job.spec then
    spec, state = unpack(call('HMGET', job.key, 'spec', 'state'))
  end
  if spec then job.spec, job.state = cjson.decode(spec), cjson.decode(state) end
  return job
end

function Job.save(job)
  changed_jobs[job] = true
end

function Job.create(id, spec_json, spec, readers)
  local state = { phase = 'queued', submitted = now, attempts = 0, resume = 'restart' }
  jobs[id] = { id = id, key = P .. 'job:' .. id, attempt = '', size = 0, readers = readers, spec = spec, state = state }
  call('HSET', jobs[id].key, 'spec', spec_json, 'size', '0', 'readers', readers, 'seen', now)
  Job.save(jobs[id])
  return jobs[id]
end

-- An attempt counts toward max_attempts from when it starts.
function Job.start(job)
  local state = job.state
  if state.counted then return end
  state.counted, state.attempts = true, state.attempts + 1
  Job.save(job)
end

function Job.expire(job, at)
  local out, body = P .. 'out:' .. job.id, P .. 'body:' .. job.id
  if at <= now then return call('DEL', job.key, out, body) end
  at = string.format('%.0f', at)
  for _, key in ipairs({ job.key, out, body }) do call('PEXPIREAT', key, at) end
end

function Job.write()
  for job in pairs(changed_jobs) do
    if not job.expires or job.expires > now then
      call('HSET', job.key, 'attempt', job.attempt, 'state', cjson.encode(job.state))
    end
    if job.expires then Job.expire(job, job.expires) end
  end
end

-- When the job must end unless something changes, and which limit that is.
function Job.due(job, seen)
  local spec, state = job.spec, job.state
  local at, limit = state.submitted + spec.timeout, 'timeout'
  if spec.queue_timeout and not state.started and spec.queue_timeout < spec.timeout then
    at, limit = state.submitted + spec.queue_timeout, 'queue_timeout'
  end
  local linger = state.callers and setting('caller_grace') * 1000 or spec.linger
  if linger and seen then
    local unread = math.ceil(seen + linger + (job.readers == '' and 0 or READER_POLL))
    if unread < at then at, limit = unread, 'linger' end
  end
  return at, limit
end

-- The soonest that a body or output can be dropped, were nobody left to end the job.
function Job.horizon(job)
  return job.state.submitted + job.spec.timeout + job.spec.keep + 3600000
end
