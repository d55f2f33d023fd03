#!lua flags=allow-oom
-- A worker's new output for all its jobs, and the end of any attempts that have ended.
-- params: worker
-- bytes:  job, attempt, offset, data, token ids, news, head, refusal, for each attempt. The last
--         four are mostly empty. News is JSON: see `News` in fabric/bus/schema.py.
-- reply:  {index from 0, size} for each that was not applied: the size that the server has, if that
--         is less than the offset, or -1 if the attempt is not the job's current one.
--#include output

local REFUSED = -1
local RESPONSES_KEPT = 24 * 3600 * 1000

local endings = {}

local function flush(id, attempt, offset, data, token_ids, news, head, refusal)
  local job = news == '' and Job.peek(id) or Job.get(id)
  if not job or job.attempt ~= attempt then return REFUSED end
  if offset > job.size then return job.size end
  if news == '' then return Output.append(job, offset, data, token_ids) end

  local state = job.state
  news = cjson.decode(news)
  news.head, news.refusal = head ~= '' and head or nil, refusal ~= '' and refusal or nil
  if news.prefill and state.prefill ~= params.worker then return REFUSED end
  Job.start(job) -- Redis may have lost its start
  if not news.prefill then
    if news.head then call('HSET', job.key, 'head', head) end
    if news.resume and offset + #data >= job.size then
      state.resume, state.needs, state.closing = news.resume, news.needs, news.closing
    end
    if news.model then state.model = news.model end
    for _, checkpoint in ipairs(news.checkpoints or {}) do
      call('HSET', job.key, string.format('checkpoint:%d', checkpoint.start), cjson.encode(checkpoint))
    end
    if news.response then
      local response, engine = unpack(news.response)
      RotatingHash(P .. 'responses').set({ response, params.worker .. ' ' .. engine }, RESPONSES_KEPT)
    end
    Output.append(job, offset, data, token_ids, news.head)
  end
  Job.save(job)
  if news.kind then endings[#endings + 1] = { job, news, data } end
end

local unapplied = {}
for i = 2, #ARGV, 8 do
  local size = flush(ARGV[i], ARGV[i + 1], tonumber(ARGV[i + 2]), unpack(ARGV, i + 3, i + 7))
  if size then unapplied[#unapplied + 1] = { (i - 2) / 8, size } end
end

-- Most calls end no attempt, and merely defining the dispatcher would double their cost.
if #endings == 0 then
  Job.write()
  Mail.send()
  return unapplied
end
--#include dispatch

local function tally(job, ending)
  local result = ending.kind == 'done' and 'succeeded' or ending.kind ~= 'rejected' and 'failed'
  if result then Worker.count(Worker.get(params.worker), result, (now - job.state.began) / 1000) end
end

local function conclude(job, ending, data)
  tally(job, ending)
  if ending.kind == 'done' and ending.prefill then return Life.end_prefill(job, data) end
  job.reporter = params.worker
  if ending.kind == 'done' then
    Life.finish(job, 'done', '', '', ending)
  elseif ending.kind == 'rejected' then
    Life.finish(job, 'failed', 'engine_error', 'The request was refused: ' .. ending.reason, ending)
  elseif ending.kind == 'interrupted' then
    Life.finish(job, 'failed', 'stream_interrupted', ending.reason .. '. Send the request again.', ending)
  else
    Life.fail(job, params.worker, ending)
  end
end

for _, ending in ipairs(endings) do conclude(unpack(ending)) end
commit()
return unapplied
