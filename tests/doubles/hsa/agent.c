/* The system's and the agents' attributes. */
#include "rocr.h"

/* Newer than Debian's headers. */
enum { MEMORY_AVAIL = 0xA015, NEAREST_CPU = 0xA113, MEMORY_PROPERTIES = 0xA114, IS_APU_BIT = 1 };

static bool all_gpus_retry(void) {
    EACH(agent, agents)
        if (agent->is_gpu && !agent->xnack) return false;
    return true;
}

hsa_status_t hsa_system_get_info(hsa_system_info_t attribute, void *value) {
    ENTER();
    if (!value) return HSA_STATUS_ERROR_INVALID_ARGUMENT;
    switch (attribute) {
    case HSA_SYSTEM_INFO_VERSION_MAJOR: ANSWER(uint16_t, 1);
    case HSA_SYSTEM_INFO_VERSION_MINOR: ANSWER(uint16_t, release < 503 ? 1 : 14);
    case HSA_SYSTEM_INFO_TIMESTAMP_FREQUENCY: ANSWER(uint64_t, TICKS_PER_SECOND);
    case HSA_AMD_SYSTEM_INFO_SVM_SUPPORTED: ANSWER(bool, true);
    case HSA_AMD_SYSTEM_INFO_SVM_ACCESSIBLE_BY_DEFAULT: ANSWER(bool, all_gpus_retry());
    default: return HSA_STATUS_ERROR_INVALID_ARGUMENT;
    }
}

hsa_status_t hsa_iterate_agents(hsa_status_t (*callback)(hsa_agent_t, void *), void *data) {
    ENTER();
    if (!callback) return HSA_STATUS_ERROR_INVALID_ARGUMENT;
    EACH(agent, agents) TRY(callback(handle_of(agent), data));
    return HSA_STATUS_SUCCESS;
}

/* Fills the whole of the documented size. */
static hsa_status_t answer_text(void *value, const char *text, size_t nbytes) {
    memset(value, 0, nbytes);
    memcpy(value, text, MIN(strlen(text), nbytes - 1));
    return HSA_STATUS_SUCCESS;
}

static hsa_status_t newer_attribute(const Agent *agent, int attribute, void *value) {
    switch (release < 503 ? 0 : attribute) {
    case MEMORY_AVAIL: ANSWER(uint64_t, agent->memory_bytes - agent->used_bytes);
    case NEAREST_CPU: ANSWER(hsa_agent_t, handle_of(&agents.items[agent->nearest_cpu]));
    case MEMORY_PROPERTIES: ANSWER(uint64_t, agent->integrated << IS_APU_BIT);
    default: return HSA_STATUS_ERROR_INVALID_ARGUMENT;
    }
}

hsa_status_t hsa_agent_get_info(hsa_agent_t handle, hsa_agent_info_t attribute, void *value) {
    ENTER();
    const Agent *agent = agent_of(handle);
    if (!agent) return HSA_STATUS_ERROR_INVALID_AGENT;
    if (!value) return HSA_STATUS_ERROR_INVALID_ARGUMENT;
    bool gpu = agent->is_gpu, narrow = strlen(agent->isa) > strlen("gfx90a");
    bool full = !gpu || (agent->integrated && release < 503);
    switch ((int)attribute) {
    case HSA_AGENT_INFO_NAME:
        answer_text(value, agent->unreadable ? "gfx90a" : agent->isa, 64);
        return agent->unreadable ? HSA_STATUS_ERROR : HSA_STATUS_SUCCESS;
    case HSA_AGENT_INFO_VENDOR_NAME: return answer_text(value, gpu ? "AMD" : "CPU", 64);
    case HSA_AMD_AGENT_INFO_PRODUCT_NAME: return answer_text(value, agent->name, 64);
    case HSA_AMD_AGENT_INFO_UUID: return answer_text(value, agent->uuid, 21);
    case HSA_AGENT_INFO_DEVICE: ANSWER(hsa_device_type_t, gpu ? HSA_DEVICE_TYPE_GPU : HSA_DEVICE_TYPE_CPU);
    case HSA_AGENT_INFO_FEATURE: ANSWER(uint32_t, agent->dispatch ? HSA_AGENT_FEATURE_KERNEL_DISPATCH : 0);
    case HSA_AGENT_INFO_PROFILE: ANSWER(hsa_profile_t, full ? HSA_PROFILE_FULL : HSA_PROFILE_BASE);
    case HSA_AGENT_INFO_WAVEFRONT_SIZE: ANSWER(uint32_t, !gpu ? 0 : narrow ? 32 : 64);
    case HSA_AGENT_INFO_WORKGROUP_MAX_SIZE: ANSWER(uint32_t, gpu ? MAX_THREADS : 0);
    case HSA_AGENT_INFO_QUEUE_MIN_SIZE: ANSWER(uint32_t, gpu ? MIN_QUEUE_SIZE : 0);
    case HSA_AGENT_INFO_QUEUE_MAX_SIZE: ANSWER(uint32_t, gpu ? MAX_QUEUE_SIZE : 0);
    case HSA_AGENT_INFO_QUEUE_TYPE: ANSWER(hsa_queue_type32_t, HSA_QUEUE_TYPE_MULTI);
    case HSA_AGENT_INFO_ISA: ANSWER(uint64_t, gpu ? HANDLE(ISA, agent - agents.items) : 0);
    case HSA_AMD_AGENT_INFO_COMPUTE_UNIT_COUNT: ANSWER(uint32_t, agent->compute_units);
    case HSA_AMD_AGENT_INFO_MAX_WAVES_PER_CU: ANSWER(uint32_t, gpu ? 32 : 0);
    default: return newer_attribute(agent, attribute, value);
    }
}
